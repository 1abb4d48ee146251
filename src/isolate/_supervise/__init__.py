"""What follows when a sandbox fails: slots, retries, bad samples, the run's log and stored lists."""

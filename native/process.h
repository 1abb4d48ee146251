/* Kills this process when the thread that forked it ends. */
int isolate_die_with_parent(void);

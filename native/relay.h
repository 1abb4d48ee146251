/* Starts a thread that moves whatever comes through each of two pipes to the end of a file. The pipes' reading ends
   must not block. */
int isolate_start_relay(int first_pipe, int first_file, int second_pipe, int second_file);

/* Moves what the pipes hold now. Returns how many bytes the files have got in all. Without the thread, it returns a
   new negative number each time. */
int64_t isolate_relay_now(void);

/* The mark is a number that changes whenever the caller has something new to show: output, or an event. */
int64_t isolate_output_mark(void);
void isolate_count_event(void);

/* Whether `size` bytes can be written without waiting for a reader. */
int isolate_has_room(int descriptor, size_t size);

/* Flushes C's streams, except those that another thread is using. Unless it `may_wait`, it also leaves out those whose
   reader is behind. */
void isolate_flush_stdio(int may_wait);
/* In a fork: drops what C's streams still hold, since the parent will write it. */
void isolate_drop_stdio(void);
void isolate_unbuffer_stdout(void);

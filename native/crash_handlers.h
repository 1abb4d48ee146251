/* Remembers the libraries' handlers that are in place now, for an isolate_take_signal that finds them gone. */
void isolate_note_handlers(void);

/* Installs our handler. If `defers`, a library's handler that it replaces still gets each fault first. */
int isolate_take_signal(int number, int defers);

/* Whether a handler's `info` and `context` can be read. `frame` is the handler's own. */
int isolate_came_from_kernel(int number, void *info, void *context, uintptr_t frame);

/* Kills this process when the thread that forked it ends. */
int isolate_die_with_parent(void);

/* Makes this process lead a group, so that what it starts can be ended with it. If the process was set to
   die with its parent, the whole group now does: the parent's death sends `signal`, whose handler kills the group. */
int isolate_lead_group(int signal);

/* Makes `signal` do nothing here. Unlike SIG_IGN, that is not passed on to the programs that this process starts. */
int isolate_survive(int signal);

/* Puts `substitute` in the place of `descriptor` in every child, even one that C code forks behind Python's back. */
int isolate_withhold_from_forks(int descriptor, int substitute);

/* How many forks lie between the start of the program and this process. -1 if libc does not tell. */
int isolate_forks_since_exec(void);

/* A function of a library that is loaded already, and that now stays loaded; or 0. Unlike ctypes, it does not hold the
   GIL while it waits for the loader's lock, whose holder may need the GIL. */
uintptr_t isolate_find_function(const char *path, const char *name);

/* On `signal`, writes to `answer` whether a timer or a child process could still wake this process. */
#define ISOLATE_NOTHING_PENDING 1
#define ISOLATE_SOMETHING_PENDING 2
int isolate_answer_questions(int signal, uintptr_t answer);

/* Starts a thread that gets no signals, and that the deadlock rule does not count as a sign of life. */
int isolate_start_own_thread(void *(*run)(void *));

/* Resident bytes that no file backs. */
int64_t isolate_private_memory(void);
/* Starts a thread that sets `flag` and aborts the process when isolate_private_memory() passes `limit`. */
int isolate_guard_memory(int64_t limit, uintptr_t flag);

/* What isolate_guard_fftw did. */
#define ISOLATE_FFTW_ABSENT 0        /* this file does not define FFTW in this precision */
#define ISOLATE_FFTW_GUARDED 1
#define ISOLATE_FFTW_NO_HOOKS 2      /* older than 3.3.5 */
#define ISOLATE_FFTW_PLANNING_ONLY 3 /* 3.3.5, built so that destroying a plan cannot be reached */

/* Puts the planner of a loaded library behind the helper's mutex. The prefix names a precision: "fftw", "fftwf"...
   `real_address` is a function that looks past lock_module's stubs, whose lock may not be taken under the mutex.
   Fails with ENOENT if the loader does not know the path, and ENOTRECOVERABLE if a fork lost the mutex. */
int isolate_guard_fftw(const char *path, const char *prefix, uintptr_t real_address);

/* A library that is not thread-safe, and has each habit that makes a library hard to lock. */
#include <setjmp.h>

typedef int toy_callback(int);
typedef struct {
    long values[64];
} toy_block;

#ifdef __cplusplus
struct Toy {
    Toy();
    virtual ~Toy();
    int race(int value);
    virtual int virtual_race(int value);
};
/* Of a class that the library does not export. */
struct Interface {
    virtual int race(int value) = 0;
};
Interface *toy_interface();
extern "C" {
#endif

/* Returns its argument, unless another thread enters meanwhile. */
int toy_race(int value);
int toy_indirect(int value);
int toy_identity(int value);
int toy_sleep(int milliseconds);
int toy_read(int descriptor);
int toy_spin_until_set(int unused);
int toy_call(toy_callback *callback, int value);
int toy_call_plainly(toy_callback *callback);
/* The library's own thread calls back, while the caller waits. */
int toy_call_in_thread(toy_callback *callback, int value);
int toy_call_in_openmp(toy_callback *callback, int count);
int toy_run_cpp_thread(int value);
/* It calls back `count` times, in a thread that outlives the call. */
int toy_start_thread(toy_callback *callback, int count);
int toy_join_thread(int unused);
int toy_pop(int unused);
int toy_push(int value);
int toy_throw(int value);
int toy_jump(jmp_buf *buffer);
int toy_jump_within(int value);
int toy_exit_thread(int unused);
int toy_crash(int unused);
int toy_fail_with(int error);
void *toy_open(void);
void toy_close(void *handle);
int toy_is_race(toy_callback *function);
toy_callback *toy_get_race(void);
int toy_points_to_race(toy_callback **function);
double toy_sum(int count, ...);
toy_block toy_add(toy_block first, long a, long b, long c, long d, long e, long f, long g, long h, long i,
                  toy_block last);
long double toy_triple(long double value);

extern volatile int toy_inside, toy_overlaps, toy_flag;

#ifdef __cplusplus
}
#endif

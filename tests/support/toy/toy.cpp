#include "toy.h"
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <pthread.h>
#include <semaphore.h>
#include <stdexcept>
#include <thread>
#include <unistd.h>

volatile int toy_inside, toy_overlaps, toy_flag;

namespace {
thread_local int depth;

struct Visit {
    Visit() {
        if (!depth++ && __atomic_fetch_add(&toy_inside, 1, __ATOMIC_SEQ_CST))
            __atomic_fetch_add(&toy_overlaps, 1, __ATOMIC_SEQ_CST);
    }
    ~Visit() {
        if (!--depth) __atomic_fetch_sub(&toy_inside, 1, __ATOMIC_SEQ_CST);
    }
};

int race_on_shared(int value) {
    static volatile int shared;
    Visit visit;
    shared = value;
    usleep(100);
    return shared;
}

struct Hidden : Interface {
    int race(int value) override { return race_on_shared(value); }
};

struct Queue {
    sem_t items;
    int value;
    Queue() { sem_init(&items, 0, 0); }
} queue;

std::thread *background;
int background_wrong;
} // namespace

Toy::Toy() { race_on_shared(-1); }
Toy::~Toy() { race_on_shared(-1); }
int Toy::race(int value) { return race_on_shared(value); }
int Toy::virtual_race(int value) { return race_on_shared(value); }

Interface *toy_interface() {
    static Hidden hidden;
    return &hidden;
}

extern "C" {
int toy_race(int value) { return race_on_shared(value); }
static int chosen(int value) { return race_on_shared(value + 1) - 1; }
static toy_callback *choose() { return chosen; }
int toy_indirect(int value) __attribute__((ifunc("choose")));
int toy_identity(int value) { return value; }

int toy_sleep(int milliseconds) {
    Visit visit;
    return usleep(1000 * milliseconds);
}

int toy_read(int descriptor) {
    Visit visit;
    char byte;
    return read(descriptor, &byte, 1) == 1 ? byte : -1;
}

int toy_spin_until_set(int) {
    Visit visit;
    while (!toy_flag) continue;
    return toy_flag;
}

int toy_call(toy_callback *callback, int value) {
    Visit visit;
    return callback(value);
}

int toy_call_plainly(toy_callback *callback) { return callback(0) + 1; }

int toy_call_in_thread(toy_callback *callback, int value) {
    std::thread([&] { value = callback(value); }).join();
    return value;
}

int toy_call_in_openmp(toy_callback *callback, int count) {
    int sum = 0;
#pragma omp parallel for num_threads(3) reduction(+ : sum)
    for (int i = 0; i < count; i++) sum += callback(i);
    return sum;
}

int toy_run_cpp_thread(int value) {
    std::thread([&] { value = toy_interface()->race(toy_race(value)); }).join();
    return value;
}

int toy_start_thread(toy_callback *callback, int count) {
    background = new std::thread([=] {
        for (int i = 0; i < count; i++) background_wrong += callback(i) != i;
    });
    return 0;
}

int toy_join_thread(int) {
    background->join();
    return background_wrong;
}

int toy_pop(int) {
    Visit visit;
    while (sem_wait(&queue.items)) continue;
    return queue.value;
}

int toy_push(int value) {
    queue.value = value;
    return sem_post(&queue.items);
}

int toy_throw(int value) {
    Visit visit;
    throw std::runtime_error(std::to_string(value));
}

int toy_jump(jmp_buf *buffer) { longjmp(*buffer, 1); }

int toy_jump_within(int value) {
    jmp_buf buffer;
    if (!setjmp(buffer)) toy_jump(&buffer);
    return race_on_shared(value);
}

int toy_exit_thread(int) { pthread_exit(nullptr); }
int toy_crash(int address) { return *reinterpret_cast<volatile int *>(static_cast<long>(address)); }
int toy_fail_with(int error) {
    int earlier = errno;
    return errno = error, earlier;
}

void *toy_open() { return calloc(1, sizeof(int)); }

void toy_close(void *handle) {
    if (++*static_cast<int *>(handle) > 1) fputs("closed twice\n", stderr), abort();
}

int toy_is_race(toy_callback *function) { return function == toy_race; }
int toy_points_to_race(toy_callback **function) { return *function == toy_race; }
toy_callback *toy_get_race() { return toy_race; }

double toy_sum(int count, ...) {
    va_list values;
    va_start(values, count);
    double sum = 0;
    for (int i = 1; i <= count; i++) sum += i * va_arg(values, double);
    va_end(values);
    return sum;
}

toy_block toy_add(toy_block first, long a, long b, long c, long d, long e, long f, long g, long h, long i,
                  toy_block last) {
    long weighted = a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g + 8 * h + 9 * i;
    for (int at = 0; at < 64; at++) first.values[at] += last.values[at] + weighted;
    return first;
}

long double toy_triple(long double value) { return 3 * value; }

#ifdef __x86_64__
typedef double wide __attribute__((vector_size(32)));
__attribute__((target("avx"))) wide toy_double_each(wide values) { return values + values; }
#endif
}

/* A library that goes wrong on demand. Built by faults.py. */
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int *volatile nowhere;
static void (*volatile no_function)(void);
static volatile int for_ever = 1;

void segfault(void) { *nowhere = 1; }

void abort_now(void) { abort(); }

void exit_with(int code) {
    printf("faults: giving up with code %d\n", code);
    exit(code);
}

int overflow_stack(void) {
    volatile char frame[256];
    frame[0] = 1;
    return for_ever ? overflow_stack() + frame[0] : 0;
}

/* Overwrites its own return address and its callers' frames, then returns. */
void smash_stack(void) {
    char buffer[16];
    char *volatile start = buffer;
    memset(start, 'A', 1024);
}

void call_null(void) { no_function(); }

static void *crashing_thread(void *unused) {
    segfault();
    return unused;
}

void crash_in_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, crashing_thread, NULL);
    pthread_join(thread, NULL);
}

/* Two blocks too large for glibc's caches. Nobody else touches their headers until use_heap frees them. */
#define BLOCK 2048
static char *volatile block, *volatile fence;

/* Writes just before a block, over its size. */
void damage_heap(void) {
    fence = malloc(BLOCK);
    block = malloc(BLOCK);
    size_t *size = (size_t *)block - 1;
    /* The flags stay, since freeing the neighbour below would read them. */
    *size |= (size_t)1 << 40;
}

void use_heap(void) {
    free(block ? block : malloc(BLOCK));
    block = NULL;
}

/* One byte past the end is still padding, so only glibc's heap checks notice. */
void overflow_block(void) {
    char *volatile small = malloc(20);
    small[20] ^= 0x7F;
    free(small);
}

void spin(void) {
    while (for_ever) {}
}

void deadlock(void) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    pthread_mutex_lock(&mutex);
}

/* 0 once the time has passed, -1 if a signal cut it short. */
int poll_ms(int milliseconds) { return poll(NULL, 0, milliseconds); }

/* Not malloc, which may find room in pages that a fork has inherited, so that the process would not grow. */
void leak(size_t bytes) {
    char *volatile lost = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (lost != MAP_FAILED) memset(lost, 1, bytes);
}

int race(int value) {
    static volatile int shared;
    shared = value;
    usleep(200);
    return shared;
}

/* Returns in both processes, as a library does that forgets to exit when its exec fails. */
int fork_and_return(void) { return fork(); }

void scribble(void *start, size_t size) { memset(start, 0xA5, size); }

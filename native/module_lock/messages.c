/* What a waiter has to say. It may not run Python code, so it writes to stderr. */
#include "module_lock.h"
#include <dlfcn.h>
#include <signal.h>

#ifndef NO_TRAMPOLINE
static void write_text(const char *text) {
    ssize_t written = write(STDERR_FILENO, text, strlen(text));
    (void)written;
}

void say(const char *format, ...) {
    char sentence[1500], line[sizeof sentence + 16];
    va_list values;
    va_start(values, format);
    vsnprintf(sentence, sizeof sentence, format, values);
    va_end(values);
    snprintf(line, sizeof line, "isolate: %s\n", sentence);
    write_text(line);
}

/* A C++ name is decoded when it is first shown, and loses its parameters. */
const char *name_of(struct function *function) {
    char *(*demangle)(const char *, char *, size_t *, int *) = NULL, *plain;
    void *runtime = strncmp(function->name, "_Z", 2) ? NULL : dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD);
    if (runtime) demangle = dlsym(runtime, "__cxa_demangle");
    if (demangle && (plain = demangle(function->name, NULL, NULL, NULL))) {
        plain[strcspn(plain, "(")] = '\0';
        function->name = plain;
    }
    return function->name;
}

void warn_of_table(struct function *function) {
    int error = errno;
    if (!function->returns_table && !atomic_exchange(&function->returns_table, true))
        say("%s() has returned a table of functions. Calls through it are NOT locked by lock_module: put the code that "
            "makes any under isolate.locked(...).",
            name_of(function));
    errno = error;
}

/* Python raises KeyboardInterrupt when a native call returns, which a waiter's never does if the holder's does not. */
static struct sigaction python_handler;
static atomic_bool is_replaced;

static void on_first_interrupt(int number) {
    int error = errno;
    write_text("isolate: this thread waits for another to leave a locked library, and Ctrl-C takes effect after that. "
               "Press it again to end the process now.\n");
    errno = error;
    python_handler.sa_handler(number);
}

void allow_second_interrupt(void) {
    if (is_replaced || sigaction(SIGINT, NULL, &python_handler) || python_handler.sa_flags & SA_SIGINFO) return;
    if (!contains(interpreter, (uintptr_t)python_handler.sa_handler)) return;
    is_replaced = true;
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_first_interrupt, .sa_flags = SA_RESETHAND}, NULL);
}

void restore_interrupts(void) {
    if (atomic_exchange(&is_replaced, false)) sigaction(SIGINT, &python_handler, NULL);
}
#endif

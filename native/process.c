#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include "process.h"

int isolate_die_with_parent(void) { return prctl(PR_SET_PDEATHSIG, SIGKILL) ? -errno : 0; }

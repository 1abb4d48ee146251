/* The descriptor on which the reporter gets the black box. Only the reporter's own table of descriptors has it. */
#define ISOLATE_REPORTER_BOX 3

/* Makes a crash of this process, or of a fork of it, start a reporter before the process dies. `command` holds the
   reporter's words, each ending in a null. faulthandler must have just been registered for the stack signal, with
   the descriptor above. A signal that has a handler already, or is ignored, is left alone. */
int isolate_report_crashes(const char *command, size_t size);
/* For a fork whose caller reports for it. */
void isolate_stop_reporting_crashes(void);

/* For crash_handlers.c. */
int isolate_is_reporting_handler(void *handler);

/* Has the idle threads of every OpenMP runtime in this process sleep at once, unless the environment says how they are
   to wait. No number of threads changes. Whatever fails here only leaves them spinning. */
void isolate_stop_spinning(void);

/* Where a library, given as its link_map, keeps the address of a function that it imports. NULL if it has none. */
void **isolate_import_entry(const void *library, const char *name);

/* Points such an entry at `function`, even if the loader has made it read-only. */
int isolate_redirect_import(void **entry, void *function);

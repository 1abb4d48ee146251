/* Redirects one library's calls of a function. Nothing here takes the loader's locks, which a fork may have lost. */
#include <errno.h>
#include <link.h>
#include <linux/futex.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include "imports.h"

#if UINTPTR_MAX == UINT32_MAX
#define RELOCATION_SYMBOL ELF32_R_SYM
#else
#define RELOCATION_SYMBOL ELF64_R_SYM
#endif

void **isolate_import_entry(const void *library, const char *name) {
    const struct link_map *map = library;
    uintptr_t tags[DT_NUM] = {0};
    for (const ElfW(Dyn) *entry = map->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag >= 0 && entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_val;

    /* Some loaders turn these offsets into addresses, and some leave them. */
    uintptr_t base = tags[DT_SYMTAB] < map->l_addr ? map->l_addr : 0;
    const ElfW(Sym) *symbols = (const void *)(base + tags[DT_SYMTAB]);
    const char *names = (const void *)(base + tags[DT_STRTAB]);
    /* A library that was built with -fno-plt has its imports in the second table. */
    uintptr_t tables[] = {tags[DT_JMPREL], tags[DT_RELA]};
    size_t sizes[] = {tags[DT_PLTREL] == DT_RELA ? tags[DT_PLTRELSZ] : 0, tags[DT_RELASZ]};
    for (int table = 0; table < 2; table++) {
        const ElfW(Rela) *imports = (const void *)(base + tables[table]);
        for (size_t i = 0; i < sizes[table] / sizeof *imports; i++)
            if (strcmp(names + symbols[RELOCATION_SYMBOL(imports[i].r_info)].st_name, name) == 0)
                return (void **)(map->l_addr + imports[i].r_offset);
    }
    return NULL;
}

int isolate_redirect_import(void **entry, void *function) {
    /* Having the kernel add 0 to the entry shows whether it can be written. */
    int unused = 0, add_nothing = FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0);
    int is_read_only = syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, NULL, entry, add_nothing) < 0;
    void *page = (void *)((uintptr_t)entry & -(uintptr_t)sysconf(_SC_PAGESIZE));
    if (is_read_only && (errno != EFAULT || mprotect(page, 1, PROT_READ | PROT_WRITE))) return -errno;
    __atomic_store_n(entry, function, __ATOMIC_RELEASE);
    if (is_read_only) mprotect(page, 1, PROT_READ);
    return 0;
}

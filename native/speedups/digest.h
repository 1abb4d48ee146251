/* A quick 64-bit checksum against accidents. It does not resist an attacker. */
#pragma once
#include <stdint.h>
#include <string.h>

static inline uint64_t digest_step(uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9E3779B97F4A7C15u;
    return state << 29 | state >> 35;
}

static inline uint64_t digest_bytes(const void *start, size_t size) {
    const char *bytes = start;
    uint64_t lanes[4] = {size, 1, 2, 3}, words[4]; /* Four lanes keep the multiplier busy. */
    for (; size >= sizeof words; bytes += sizeof words, size -= sizeof words) {
        memcpy(words, bytes, sizeof words);
        for (int lane = 0; lane < 4; lane++) lanes[lane] = digest_step(lanes[lane], words[lane]);
    }
    memset(words, 0, sizeof words);
    if (size) memcpy(words, bytes, size);
    uint64_t state = 0;
    for (int lane = 0; lane < 4; lane++) state = digest_step(state, digest_step(lanes[lane], words[lane]));
    return state;
}

// A target with masks, gathers and rip-relative operands, in the widest vectors that the compiler may use.
#include <immintrin.h>
#include <stdio.h>

int numbers[16] __attribute__((aligned(64))) = {3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3};
int sums[16] __attribute__((aligned(64)));

__attribute__((noinline)) void mix(void) {
#ifdef __AVX512F__
    __m512i sum = _mm512_load_si512(sums), places = _mm512_and_si512(sum, _mm512_set1_epi32(15));
    __m512i picked = _mm512_i32gather_epi32(places, numbers, 4);
    sum = _mm512_mask_add_epi32(sum, _mm512_cmpgt_epi32_mask(picked, places), sum, picked);
    _mm512_store_si512(sums, _mm512_add_epi32(sum, _mm512_load_si512(numbers)));
#else
    __m256i sum = _mm256_load_si256((void *)sums), places = _mm256_and_si256(sum, _mm256_set1_epi32(15));
    __m256i picked = _mm256_i32gather_epi32(numbers, places, 4);
    sum = _mm256_add_epi32(sum, _mm256_and_si256(_mm256_cmpgt_epi32(picked, places), picked));
    _mm256_store_si256((void *)sums, _mm256_add_epi32(sum, _mm256_load_si256((void *)numbers)));
#endif
}

int main(void) {
    for (int round = 0; round < 200; round++)
        mix();
    for (int i = 0; i < 16; i++)
        printf("%x ", sums[i]);
}

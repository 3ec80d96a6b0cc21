"""CPU kernels for passes of a few tokens a row: a linear layer, a layer norm, and attention over each row's keys.

PyTorch's are made for many tokens, and its attention needs one call for each length. The source is a string because
the Hub loads only Python files. The compiler is given TILE, SIZE (of a head) and PACK (numbers in 32 bits).
"""

TILE = 64  # Outputs, or cached tokens, that are stored together.

SOURCE = r"""
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined __AVX512F__
enum { LANES = 16, SPAN = 4 };  /* floats in a vector; vectors of sums that fit the registers for each query */
#elif defined __AVX2__
enum { LANES = 8, SPAN = 2 };
#else
enum { LANES = 4, SPAN = 4 };
#endif
enum { BLOCK = 4 };             /* tokens that share each load of a weight, key or value */
enum { STRETCH = 128 };         /* tokens whose inputs stay in the processor's cache while the weights go by */
#define VECTOR(type) __attribute__((vector_size(LANES * sizeof(type)), aligned(2), may_alias)) type
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
typedef VECTOR(float) floats;
typedef VECTOR(uint32_t) words;

/* A word is one float32 or two bfloat16 numbers, which `dot` multiplies pairwise and sums. */
#if PACK == 1
typedef float number;
INLINE floats dot(floats sum, words a, words b) { return sum + (floats)a * (floats)b; }
INLINE floats load(const number *from) { return *(const floats *)from; }
INLINE void store(number *to, floats x) { *(floats *)to = x; }
#else
typedef uint16_t number;
typedef VECTOR(uint16_t) numbers;
INLINE floats dot(floats sum, words a, words b) {
#ifdef __AVX512BF16__
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + (floats)(a << 16) * (floats)(b << 16) + (floats)(a & 0xffff0000) * (floats)(b & 0xffff0000);
#endif
}
INLINE floats load(const number *from) { return (floats)(__builtin_convertvector(*(numbers *)from, words) << 16); }
INLINE void store(number *to, floats x) {
    *(numbers *)to = __builtin_convertvector(((words)x + 0x8000) >> 16, numbers);
}
#endif

INLINE floats choose(words mask, floats a, floats b) { return (floats)((words)a & mask | (words)b & ~mask); }

INLINE float total(floats x) {
    float sum = 0;
    UNROLL for (int lane = 0; lane < LANES; lane += 4) sum += (x[lane] + x[lane + 1]) + (x[lane + 2] + x[lane + 3]);
    return sum;
}

/* 2^x for x <= 0 to float32's precision, and exactly 0 far below that. */
INLINE floats power_of_two(floats x) {
    floats rounded = x + 0x1.8p23f, f = x - (rounded - 0x1.8p23f);
    floats series = 1 + f * (6.9314718e-1f + f * (2.4022648e-1f + f * (5.5503325e-2f
                      + f * (9.6184374e-3f + f * (1.3398874e-3f + f * 1.5353362e-4f)))));
    return (floats)(((words)series + ((words)rounded << 23)) & ~(words)(x < -64));
}

/* out[BLOCK][width] = left[BLOCK][depth] x right[depth][width], the last two in words. */
INLINE void product(float *out, long stride, const number *const *left, const number *right, long depth, int width) {
    UNROLL for (int column = 0; column < width; column += SPAN * LANES) {
        floats sums[BLOCK][SPAN] = {0};
        for (long d = 0; d < depth; d++)
            UNROLL for (int q = 0; q < BLOCK; q++)
                UNROLL for (int s = 0; s < SPAN; s++)
                    if (column + s * LANES < width)
                        sums[q][s] = dot(sums[q][s], (words){0} + ((const uint32_t *)left[q])[d],
                                         *(const words *)(right + (d * width + column + s * LANES) * PACK));
        UNROLL for (int q = 0; q < BLOCK; q++)
            UNROLL for (int s = 0; s < SPAN; s++)
                if (column + s * LANES < width) *(floats *)(out + q * stride + column + s * LANES) = sums[q][s];
    }
}

/* GELU's tanh form is x * sigmoid(z). */
INLINE floats gelu(floats x) {
    floats z = x * (2.3022082f + 0.10294324f * x * x), small = power_of_two(choose((words)(z > 0), -z, z));
    return choose((words)(z > 0), x, x * small) / (1 + small);
}

INLINE floats relu(floats x) { return choose((words)(x < 0), (floats){0}, x); }

enum { GELU = 1, RELU = 2 };
typedef struct {
    number *out, *x, *weights;
    float *bias;
    long tokens, inputs, outputs, activation, threads;
} linear_call;

/* The weights are packed as [outputs / TILE][inputs / PACK][TILE][PACK], so that a tile is read in order. */
void linear(const linear_call *c) {
    #pragma omp parallel num_threads(c->threads)
    for (long first = 0; first < c->tokens; first += STRETCH) {
        #pragma omp for schedule(static) nowait
        for (long tile = 0; tile < c->outputs; tile += TILE)
            for (long token = first; token < first + STRETCH && token < c->tokens; token += BLOCK) {
                const number *rows[BLOCK];
                float sums[BLOCK][TILE];
                number spare[TILE];
                for (int q = 0; q < BLOCK; q++)
                    rows[q] = c->x + (token + q < c->tokens ? token + q : token) * c->inputs;
                product(sums[0], TILE, rows, c->weights + tile * c->inputs, c->inputs / PACK, TILE);
                for (int q = 0; q < BLOCK && token + q < c->tokens; q++) {
                    number *out = c->out + (token + q) * c->outputs + tile;
                    number *to = tile + TILE > c->outputs ? spare : out;
                    for (int j = 0; j < TILE; j += LANES) {
                        floats sum = *(floats *)(sums[q] + j) + *(floats *)(c->bias + tile + j);
                        store(to + j, c->activation == GELU ? gelu(sum) : c->activation == RELU ? relu(sum) : sum);
                    }
                    if (to == spare) memcpy(out, spare, (c->outputs - tile) * sizeof(number));
                }
            }
    }
}

typedef struct { number *out, *x, *weight, *bias; long tokens, width; double epsilon; } norm_call;

void layer_norm(const norm_call *c) {
    for (long row = 0; row < c->tokens * c->width; row += c->width) {
        const number *x = c->x + row;
        floats sums = {0}, squares = {0};
        for (long j = 0; j < c->width; j += LANES) sums += load(x + j);
        float mean = total(sums) / c->width;
        for (long j = 0; j < c->width; j += LANES) squares += (load(x + j) - mean) * (load(x + j) - mean);
        float scale = 1 / __builtin_sqrtf(total(squares) / c->width + (float)c->epsilon);
        for (long j = 0; j < c->width; j += LANES)
            store(c->out + row + j, (load(x + j) - mean) * scale * load(c->weight + j) + load(c->bias + j));
    }
}

/* Turns scores[0:length] into weights, in place, of which only [first, last] are not zero. Returns their sum. */
INLINE float weigh(float *scores, long length, long first, long last, float scale) {
    for (long j = 0; j < first; j++) scores[j] = -__builtin_inff();
    for (long j = last + 1; j < length; j++) scores[j] = -__builtin_inff();
    floats tops = *(floats *)scores, sums = {0};
    for (long j = LANES; j < length; j += LANES) {
        floats next = *(floats *)(scores + j);
        tops = choose((words)(next > tops), next, tops);
    }
    float top = tops[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    for (long j = 0; j < length; j += LANES) {
        floats weights = power_of_two((*(floats *)(scores + j) - top) * scale);
        store((number *)scores + j, weights);
        sums += weights;
    }
    return total(sums);
}

typedef struct { long slot, start, first, count; } segment;
typedef struct { number *data; long head, token; } states;

/* One head's cache holds keys as [tile][SIZE / PACK][TILE][PACK] and values as [position / PACK][SIZE][PACK]. */
static void remember(number *keys, number *values, const number *key, const number *value, long position) {
    keys += position / TILE * TILE * SIZE + position % TILE * PACK;
    values += position / PACK * PACK * SIZE + position % PACK;
    for (int d = 0; d < SIZE; d++) keys[d / PACK * PACK * TILE + d % PACK] = key[d], values[d * PACK] = value[d];
}

static void attend_segment(number *out, states query, const number *keys, const number *values, segment part,
                           long head, long group, long heads, long window, float scale) {
    long queries = part.count * group, stride = (part.start + part.count + TILE) / TILE * TILE + LANES;
    float *scores = aligned_alloc(64, (BLOCK * stride * sizeof(float) + 63) / 64 * 64), mixed[BLOCK][SIZE], sums[BLOCK];
    for (long block = 0; block < queries; block += BLOCK) {
        const number *rows[BLOCK];
        long tokens[BLOCK], members[BLOCK];
        for (int q = 0; q < BLOCK; q++) {
            long index = block + q < queries ? block + q : queries - 1;
            tokens[q] = index / group, members[q] = head * group + index % group;
            rows[q] = query.data + members[q] * query.head + (part.first + tokens[q]) * query.token;
        }
        long oldest = part.start + tokens[0] - window + 1, from = oldest > 0 ? oldest / TILE * TILE : 0;
        long length = (part.start + tokens[BLOCK - 1] - from + LANES) / LANES * LANES;
        for (long j = 0; j < length; j += TILE)
            product(scores + j, stride, rows, keys + (from + j) * SIZE, SIZE / PACK, TILE);
        for (int q = 0; q < BLOCK; q++) {
            long last = part.start + tokens[q] - from;
            if (block + q < queries) sums[q] = weigh(scores + q * stride, length, last - window + 1, last, scale);
            rows[q] = (number *)(block + q < queries ? scores + q * stride : scores);
        }
        product(mixed[0], SIZE, rows, values + from * SIZE, length / PACK, SIZE);
        for (int q = 0; q < BLOCK && block + q < queries; q++)
            for (int d = 0; d < SIZE; d += LANES)
                store(out + ((part.first + tokens[q]) * heads + members[q]) * SIZE + d,
                      *(floats *)(mixed[q] + d) / sums[q]);
    }
    free(scores);
}

typedef struct { states query, key, value; number *out; long heads, key_heads, window; double scale; } layer_call;
typedef struct { number *keys, *values; long capacity; segment *segments; long count, threads; } pass_call;

void attend(const layer_call *c, const pass_call *p) {
    #pragma omp parallel num_threads(p->threads)
    for (int writing = 1; writing >= 0; writing--) {
        #pragma omp for schedule(static, 1)
        for (long task = 0; task < p->count * c->key_heads; task++) {
            segment part = p->segments[task / c->key_heads];
            long head = task % c->key_heads, offset = (part.slot * c->key_heads + head) * p->capacity * SIZE;
            if (writing)
                for (long t = 0; t < part.count; t++)
                    remember(p->keys + offset, p->values + offset,
                             c->key.data + head * c->key.head + (part.first + t) * c->key.token,
                             c->value.data + head * c->value.head + (part.first + t) * c->value.token, part.start + t);
            else
                attend_segment(c->out, c->query, p->keys + offset, p->values + offset, part, head,
                               c->heads / c->key_heads, c->heads, c->window, c->scale * 1.4426950408889634);
        }
    }
}
"""

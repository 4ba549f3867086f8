// RoIAlign (He et al., 2017) over all pyramid levels in one launch. One block per box.
// Boxes arrive best first, scattered over the pyramid. They are pooled in order of level and position instead, so that
// neighbouring blocks find their features in the L2 cache.

constexpr int MAX_LEVELS = 6;
constexpr int MAX_BOXES = 4096;  // of one image
constexpr int BAND = 8;          // feature rows that count as one position

struct Level {
    const void* features;
    int height, width;
    float scale, min_area;
};

struct RoiAlignArgs {
    Level levels[MAX_LEVELS];
    const float* boxes;  // [B, R, 4]
    void* pooled;        // [B, R, output_height, output_width, channels]
    int* order;          // workspace [B, R]: the box that each block pools; null for their own order
    int level_count, boxes_per_image, channels;
    int pixel_stride;  // channels-last: elements per pixel, padding included; planar: 0
    int output_height, output_width, sampling_ratio, max_pooling;
};

// NVRTC has no cuda_fp16.h without a toolkit, so half precision is two PTX conversions.
struct Half {
    unsigned short bits;
};
#ifdef __CUDACC__
__device__ inline float widen(Half value) {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
    return result;
}
__device__ inline void narrow(float value, Half& result) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
}
#else
float widen(Half value);
void narrow(float value, Half& result);
#endif
__device__ inline float widen(float value) { return value; }
__device__ inline void narrow(float value, float& result) { result = value; }

// N neighbouring channels, moved by one load or store.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack {
    T values[N];
};

// The two pixels around a coordinate, by torchvision's border rule. Outside (or NaN), `inside` is false.
struct Neighbours {
    bool inside;
    int index[2];
    float weight[2];

    __device__ Neighbours(float position, int length) {
        inside = position >= -1.f && position <= length;
        const float clamped = fminf(fmaxf(position, 0.f), length - 1.f);
        index[0] = (int)clamped;
        index[1] = min(index[0] + 1, length - 1);
        weight[1] = clamped - index[0];
        weight[0] = 1.f - weight[1];
    }
};

// One side of a box, in feature pixels, divided into bins.
struct Side {
    float start, bin;
    int samples, length;

    __device__ Side(float low, float high, int bins, int pixels, const RoiAlignArgs& a) : length(pixels) {
        if (a.max_pooling) low = roundf(low), high = roundf(high) + 1.f;
        start = low;
        bin = fmaxf(high - low, 1.f) / bins;
        // No box inside the image needs more samples than this, so a wild one cannot stall the kernel.
        samples = a.sampling_ratio ? a.sampling_ratio : (int)ceilf(fminf(bin, length));
    }

    __device__ Neighbours sample(int index, int step) const {
        return Neighbours(start + index * bin + (step + 0.5f) * (bin / samples), length);
    }

    __device__ int clamp(float pixel) const { return (int)fminf(fmaxf(pixel, 0.f), length); }
    __device__ int first(int index) const { return clamp(start + floorf(index * bin)); }
    __device__ int end(int index) const { return clamp(start + ceilf((index + 1) * bin)); }
};

// N channels of one level.
template <typename T, int N>
struct Planes {
    const T* origin;
    long long pixel_stride;
    int width;

    __device__ Pack<T, N> at(int y, int x) const { return *(const Pack<T, N>*)(origin + (y * width + x) * pixel_stride); }
};

template <typename T, int N>
__device__ inline void average(const Planes<T, N> planes, Side down, Side across, int row, int column, float* out) {
    const float share = 1.f / (down.samples * across.samples);
    for (int step_y = 0; step_y < down.samples; ++step_y) {
        const Neighbours y = down.sample(row, step_y);
        for (int step_x = 0; step_x < across.samples; ++step_x) {
            const Neighbours x = across.sample(column, step_x);
            if (!(y.inside && x.inside)) continue;
#pragma unroll
            for (int corner = 0; corner < 4; ++corner) {
                const float weight = share * y.weight[corner / 2] * x.weight[corner % 2];
                const Pack<T, N> pack = planes.at(y.index[corner / 2], x.index[corner % 2]);
#pragma unroll
                for (int i = 0; i < N; ++i) out[i] += weight * widen(pack.values[i]);
            }
        }
    }
}

// RoI pooling (Girshick, 2015). A bin with no pixels stays 0.
template <typename T, int N>
__device__ inline void maximum(const Planes<T, N> planes, Side down, Side across, int row, int column, float* out) {
    bool empty = true;
    for (int y = down.first(row); y < down.end(row); ++y) {
        for (int x = across.first(column); x < across.end(column); ++x) {
            const Pack<T, N> pack = planes.at(y, x);
#pragma unroll
            for (int i = 0; i < N; ++i) out[i] = empty ? widen(pack.values[i]) : fmaxf(out[i], widen(pack.values[i]));
            empty = false;
        }
    }
}

// The level that suits a box's area. Its number goes to `number`.
__device__ inline Level level_of(const float* box, const RoiAlignArgs& a, int& number) {
    const float area = (box[2] - box[0]) * (box[3] - box[1]);
    Level level = a.levels[0];
    number = 0;
#pragma unroll  // constant indices keep the arguments out of local memory
    for (int i = 1; i < MAX_LEVELS; ++i)
        if (i < a.level_count && area >= a.levels[i].min_area) level = a.levels[i], number = i;
    return level;
}

// Ascending by level, then by band of rows, then by column.
__device__ inline int position_key(const float* box, const RoiAlignArgs& a) {
    int number;
    const float scale = level_of(box, a, number).scale;
    const int row = (int)fminf(fmaxf(0.5f * (box[1] + box[3]) * scale, 0.f), 4095.f);
    const int column = (int)fminf(fmaxf(0.5f * (box[0] + box[2]) * scale, 0.f), 4095.f);
    return number << 24 | (row / BAND) << 12 | column;
}

// Fills `order`. A box's place is the count of boxes before it. A block places 32 boxes, and each of its eight
// warps counts an eighth of the others.
extern "C" __global__ void __launch_bounds__(256) roi_order(const RoiAlignArgs a) {
    __shared__ int keys[MAX_BOXES];
    __shared__ int counts[8][32];
    const int boxes = a.boxes_per_image, first = blockIdx.y * boxes;
    for (int i = threadIdx.x; i < boxes; i += blockDim.x) keys[i] = position_key(a.boxes + (first + i) * 4ll, a);
    __syncthreads();  // the keys are complete

    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int own = blockIdx.x * 32 + lane;
    int before = 0;
    if (own < boxes)
        for (int i = warp; i < boxes; i += 8) before += keys[i] < keys[own] || (keys[i] == keys[own] && i < own);
    counts[warp][lane] = before;
    __syncthreads();  // the counts are complete

    if (warp > 0 || own >= boxes) return;
    for (int other = 1; other < 8; ++other) before += counts[other][lane];
    a.order[first + before] = first + own;
}

template <typename T, int N>
__device__ void roi_align(const RoiAlignArgs& a) {
    const long long index = a.order ? a.order[blockIdx.x] : blockIdx.x;
    const float* box = a.boxes + index * 4;
    int number;
    const Level level = level_of(box, a, number);
    const Side across(box[0] * level.scale, box[2] * level.scale, a.output_width, level.width, a);
    const Side down(box[1] * level.scale, box[3] * level.scale, a.output_height, level.height, a);

    const long long pixels = level.height * level.width;
    const long long channel_stride = a.pixel_stride ? 1 : pixels;
    const long long image_stride = pixels * (a.pixel_stride ? a.pixel_stride : a.channels);
    const T* image = (const T*)level.features + index / a.boxes_per_image * image_stride;
    const int packs = a.channels / N, items = a.output_height * a.output_width * packs;

    for (int item = threadIdx.x; item < items; item += blockDim.x) {
        const int row = item / packs / a.output_width, column = item / packs % a.output_width;
        const Planes<T, N> planes{image + item % packs * N * channel_stride, max(a.pixel_stride, 1), level.width};
        float values[N] = {};
        if (a.max_pooling) maximum(planes, down, across, row, column, values);
        else average(planes, down, across, row, column, values);
        Pack<T, N> result;
#pragma unroll
        for (int i = 0; i < N; ++i) narrow(values[i], result.values[i]);
        ((Pack<T, N>*)a.pooled)[index * items + item] = result;
    }
}

// The packed forms move 16 bytes at a time. They need channels-last features and whole packs.
extern "C" __global__ void roi_align_float32_packed(const RoiAlignArgs a) { roi_align<float, 4>(a); }
extern "C" __global__ void roi_align_float16_packed(const RoiAlignArgs a) { roi_align<Half, 8>(a); }
extern "C" __global__ void roi_align_float32(const RoiAlignArgs a) { roi_align<float, 1>(a); }
extern "C" __global__ void roi_align_float16(const RoiAlignArgs a) { roi_align<Half, 1>(a); }

// RoIAlign (He et al., 2017) over all pyramid levels in one launch. One block per box.

constexpr int MAX_LEVELS = 6;

struct Level {
    const void* features;
    int height, width;
    float scale, min_area;
};

struct RoiAlignArgs {
    Level levels[MAX_LEVELS];
    const float* boxes;  // [B, R, 4]
    void* pooled;        // [B, R, P, P, channels]
    int level_count, boxes_per_image, channels;
    int pixel_stride;  // channels-last: elements per pixel, padding included; planar: 0
    int output_size, sampling_ratio;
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

template <typename T, int N>
__device__ void roi_align(const RoiAlignArgs& a) {
    const float* box = a.boxes + blockIdx.x * 4ll;
    const float area = (box[2] - box[0]) * (box[3] - box[1]);
    Level level = a.levels[0];
#pragma unroll  // constant indices keep the arguments out of local memory
    for (int i = 1; i < MAX_LEVELS; ++i)
        if (i < a.level_count && area >= a.levels[i].min_area) level = a.levels[i];

    const int side = a.output_size, samples = a.sampling_ratio;
    const float left = box[0] * level.scale, top = box[1] * level.scale;
    const float step_x = fmaxf(box[2] * level.scale - left, 1.f) / (side * samples);
    const float step_y = fmaxf(box[3] * level.scale - top, 1.f) / (side * samples);

    const long long pixels = level.height * level.width;
    const long long pixel_stride = a.pixel_stride ? a.pixel_stride : 1;
    const long long channel_stride = a.pixel_stride ? 1 : pixels;
    const long long image_stride = pixels * (a.pixel_stride ? a.pixel_stride : a.channels);
    const T* image = (const T*)level.features + blockIdx.x / a.boxes_per_image * image_stride;
    const int packs = a.channels / N, items = side * side * packs;

    for (int item = threadIdx.x; item < items; item += blockDim.x) {
        const int bin = item / packs;
        const T* channel = image + item % packs * N * channel_stride;
        float sum[N] = {};
        for (int row = 0; row < samples; ++row) {
            const Neighbours y(top + (bin / side * samples + row + 0.5f) * step_y, level.height);
            for (int column = 0; column < samples; ++column) {
                const Neighbours x(left + (bin % side * samples + column + 0.5f) * step_x, level.width);
                if (!(y.inside && x.inside)) continue;
#pragma unroll
                for (int corner = 0; corner < 4; ++corner) {
                    const int pixel = y.index[corner / 2] * level.width + x.index[corner % 2];
                    const float weight = y.weight[corner / 2] * x.weight[corner % 2];
                    const Pack<T, N> pack = *(const Pack<T, N>*)(channel + pixel * pixel_stride);
#pragma unroll
                    for (int i = 0; i < N; ++i) sum[i] += weight * widen(pack.values[i]);
                }
            }
        }
        const float mean = 1.f / (samples * samples);
        Pack<T, N> result;
#pragma unroll
        for (int i = 0; i < N; ++i) narrow(sum[i] * mean, result.values[i]);
        ((Pack<T, N>*)a.pooled)[(long long)blockIdx.x * items + item] = result;
    }
}

// The packed forms move 16 bytes at a time. They need channels-last features and whole packs.
extern "C" __global__ void roi_align_float32_packed(const RoiAlignArgs a) { roi_align<float, 4>(a); }
extern "C" __global__ void roi_align_float16_packed(const RoiAlignArgs a) { roi_align<Half, 8>(a); }
extern "C" __global__ void roi_align_float32(const RoiAlignArgs a) { roi_align<float, 1>(a); }
extern "C" __global__ void roi_align_float16(const RoiAlignArgs a) { roi_align<Half, 1>(a); }

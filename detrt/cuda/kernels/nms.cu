// Grouped NMS in two launches with no host round trip: suppress within each group, then merge the groups.
// Overlaps are held as bit masks, one 32 x 32 tile at a time, so memory grows with N and not with its square.

constexpr int MAX_CANDIDATES = 4096;
constexpr int TILE = 32;  // a warp; nms_suppress runs one warp per candidate of a tile
constexpr unsigned ALL_LANES = 0xffffffffu;

struct alignas(16) Box {
    float x1, y1, x2, y2;
};

struct NmsArgs {
    const Box* boxes;     // [B, G, N]
    const float* scores;  // [B, G, N]
    Box* kept_boxes;      // workspace [B, G, capacity], best first
    float* kept_scores;   // workspace [B, G, capacity]
    int* kept_counts;     // workspace [B, G]
    Box* best_boxes;      // [B, K]
    float* best_scores;   // [B, K]
    int* best_groups;     // [B, K]
    int* best_counts;     // [B]
    int groups, candidates, capacity, max_output;
    float iou_threshold, score_threshold;
};

__device__ inline bool overlaps(const Box a, const Box b, float threshold) {
    const float width = fminf(a.x2, b.x2) - fmaxf(a.x1, b.x1);
    const float height = fminf(a.y2, b.y2) - fmaxf(a.y1, b.y1);
    if (!(width > 0.f && height > 0.f)) return false;
    const float shared = width * height;
    return shared / ((a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1) - shared) > threshold;
}

// Ascending keys are descending scores, with ties in index order. The index is the low half.
__device__ inline unsigned long long sort_key(float score, int index) {
    const unsigned bits = __float_as_uint(score + 0.f);  // the addition turns -0 into +0
    return (unsigned long long)(bits >> 31 ? bits : bits ^ 0x7fffffffu) << 32 | index;
}

// Bitonic sort by the whole block. The caller has synchronised; so has this on return.
__device__ inline void sort(unsigned long long* keys, int count) {
    int length = 1;
    while (length < count) length *= 2;
    for (int i = count + threadIdx.x; i < length; i += blockDim.x) keys[i] = ~0ull;
    __syncthreads();
    for (int run = 2; run <= length; run *= 2) {
        for (int gap = run / 2; gap > 0; gap /= 2) {
            for (int pair = threadIdx.x; pair < length / 2; pair += blockDim.x) {
                const int i = 2 * pair - (pair & (gap - 1));
                const unsigned long long low = keys[i], high = keys[i + gap];
                if ((low > high) == !(i & run)) {
                    keys[i] = high;
                    keys[i + gap] = low;
                }
            }
            __syncthreads();
        }
    }
}

// One block of TILE warps per group.
extern "C" __global__ void __launch_bounds__(TILE * TILE) nms_suppress(const NmsArgs a) {
    __shared__ unsigned long long keys[MAX_CANDIDATES];
    __shared__ unsigned rivals[TILE];  // per candidate of the tile: the better ones in it that overlap it
    __shared__ int count, kept;

    const long long group = blockIdx.x;
    const Box* boxes = a.boxes + group * a.candidates;
    const float* scores = a.scores + group * a.candidates;
    Box* kept_boxes = a.kept_boxes + group * a.capacity;
    const int warp = threadIdx.x / TILE, lane = threadIdx.x % TILE;

    if (threadIdx.x == 0) count = kept = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < a.candidates; i += blockDim.x)
        if (scores[i] > a.score_threshold) keys[atomicAdd(&count, 1)] = sort_key(scores[i], i);
    __syncthreads();
    sort(keys, count);

    for (int first = 0; first < count; first += TILE) {
        const int before = kept, members = min(count - first, TILE);
        if (before == a.capacity) break;

        const int index = lane < members ? (int)(unsigned)keys[first + lane] : 0;
        const Box peer = boxes[index];
        if (warp < members) {
            const Box box = boxes[(unsigned)keys[first + warp]];
            bool hit = false;
            for (int i = lane; i < before && !hit; i += TILE) hit = overlaps(kept_boxes[i], box, a.iou_threshold);
            const unsigned hits = __ballot_sync(ALL_LANES, hit);
            const unsigned mask = __ballot_sync(ALL_LANES, lane < warp && overlaps(peer, box, a.iou_threshold));
            if (lane == 0) rivals[warp] = hits ? ALL_LANES : mask;  // a true mask never has every bit
        }
        __syncthreads();  // the tile's masks are complete

        if (warp == 0) {
            unsigned alive = 0;
            for (int i = 0; i < members; ++i)
                if (rivals[i] != ALL_LANES && !(rivals[i] & alive)) alive |= 1u << i;
            const int slot = before + __popc(alive & ((1u << lane) - 1));
            if ((alive >> lane & 1) && slot < a.capacity) {
                kept_boxes[slot] = peer;
                a.kept_scores[group * a.capacity + slot] = scores[index];
            }
            if (lane == 0) kept = min(before + __popc(alive), a.capacity);
        }
        __syncthreads();  // the survivors are stored
    }
    if (threadIdx.x == 0) a.kept_counts[group] = kept;
}

// One block per group. A survivor's place is the number of survivors ahead of it in all groups.
extern "C" __global__ void nms_merge(const NmsArgs a) {
    const int image = blockIdx.x / a.groups, group = blockIdx.x % a.groups;
    const int* counts = a.kept_counts + image * a.groups;
    const long long start = (long long)image * a.groups * a.capacity;
    const float* scores = a.kept_scores + start;
    const int output = image * a.max_output;

    for (int i = threadIdx.x; i < counts[group]; i += blockDim.x) {
        const float score = scores[group * a.capacity + i];
        int place = i;
        for (int other = 0; other < a.groups && place < a.max_output; ++other) {
            int low = 0, high = other == group ? 0 : counts[other];
            while (low < high) {
                const int middle = (low + high) / 2;
                const float rival = scores[other * a.capacity + middle];
                if (rival > score || (rival == score && other < group)) low = middle + 1;
                else high = middle;
            }
            place += low;
        }
        if (place < a.max_output) {
            a.best_boxes[output + place] = a.kept_boxes[start + group * a.capacity + i];
            a.best_scores[output + place] = score;
            a.best_groups[output + place] = group;
        }
    }

    if (group != 0) return;
    int total = 0;
    for (int other = 0; other < a.groups; ++other) total += counts[other];
    if (threadIdx.x == 0) a.best_counts[image] = min(total, a.max_output);
    for (int place = total + threadIdx.x; place < a.max_output; place += blockDim.x) {
        a.best_boxes[output + place] = Box{0.f, 0.f, 0.f, 0.f};
        a.best_scores[output + place] = 0.f;
        a.best_groups[output + place] = 0;
    }
}

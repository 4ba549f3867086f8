// Scales a BGR frame onto the top left of the canvas and zeroes the rest. One thread per canvas pixel.

struct ResizeArgs {
    const unsigned char* frame;  // [frame_height, frame_width, 3]
    unsigned char* canvas;       // [canvas_height, canvas_width, 3]
    int* size;                   // receives width and height: the model's second input
    int frame_width, frame_height;
    int canvas_width, canvas_height;
    int width, height;  // of the scaled frame; 0 empties this slot of the batch
    int antialias;
};

// A triangle filter along one axis. With a radius of 1 it is plain bilinear interpolation.
struct Taps {
    int first, last;
    float centre, slope;

    __device__ Taps(int target, int target_length, int source_length, int antialias) {
        const float step = (float)source_length / target_length;
        const float radius = antialias ? fmaxf(step, 1.f) : 1.f;
        centre = (target + 0.5f) * step - 0.5f;  // pixel centres lie at half-integers
        slope = 1.f / radius;
        first = max((int)ceilf(centre - radius), 0);
        last = min((int)floorf(centre + radius), source_length - 1);
    }

    __device__ float weight(int source) const { return fmaxf(1.f - fabsf(source - centre) * slope, 0.f); }
};

extern "C" __global__ void resize(const ResizeArgs a) {
    const int x = blockIdx.x * blockDim.x + threadIdx.x;
    const int y = blockIdx.y;
    if (x >= a.canvas_width) return;
    if (x == 0 && y == 0) {
        a.size[0] = a.width;
        a.size[1] = a.height;
    }

    float sum[3] = {0.f, 0.f, 0.f};
    float total = 1.f;
    if (x < a.width && y < a.height) {
        const Taps across(x, a.width, a.frame_width, a.antialias);
        const Taps down(y, a.height, a.frame_height, a.antialias);
        total = 0.f;
        for (int row = down.first; row <= down.last; ++row) {
            const unsigned char* line = a.frame + (long long)row * a.frame_width * 3;
            for (int column = across.first; column <= across.last; ++column) {
                const float weight = down.weight(row) * across.weight(column);
                for (int c = 0; c < 3; ++c) sum[c] += weight * line[column * 3 + c];
                total += weight;
            }
        }
    }
    unsigned char* pixel = a.canvas + (y * a.canvas_width + x) * 3;
    for (int c = 0; c < 3; ++c) pixel[c] = (unsigned char)(sum[c] / total + 0.5f);
}

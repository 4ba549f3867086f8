// A libcuda for machines with no GPU, as strict as we can make it.
//
// Nothing that is enqueued runs until someone waits for it, so a missing synchronisation reads stale data.
// New memory is dirty. A call with no current context fails, and so does what a capture forbids.
#include <dlfcn.h>

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "device.h"
#include "kernels.cu"  // the package's kernels, joined; the next include lists them

float widen(Half value) {
    _Float16 half;
    memcpy(&half, &value.bits, 2);
    return half;
}

void narrow(float value, Half& result) {
    const _Float16 half = value;
    memcpy(&result.bits, &half, 2);
}

namespace {

using Work = std::function<void()>;
using Graph = std::vector<Work>;
using Kernel = std::function<Work(Index grid, unsigned threads, const void* args)>;

template <typename Args>
Kernel kernel(void (*function)(Args), bool synchronises) {
    return [=](Index grid, unsigned threads, const void* given) -> Work {
        Args args;
        memcpy(&args, given, sizeof args);
        return [=] { fibers::run_grid(grid, threads, synchronises, [&] { function(args); }); };
    };
}

std::map<std::string, Kernel> kernels = {
#include "kernel_table.inc"
};

struct Stream {
    std::deque<Work> queue;
    size_t enqueued = 0, finished = 0;
    Graph* capture = nullptr;
};

using Clock = std::chrono::steady_clock;

struct Event {
    bool timed = false;
    std::shared_ptr<Clock::time_point> moment;
    Stream* stream = nullptr;
    size_t position = 0;
};

enum { OK = 0, INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500, NOT_READY = 600,
       ALREADY_REGISTERED = 712, NOT_REGISTERED = 713, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901 };

struct Block {
    size_t size;
    bool pinned;
    bool registered = false;  // the caller's own memory
};

std::mutex state, running;  // `running` is held while work runs, and work may take Python's lock
std::map<const char*, Block> blocks;
int live_objects, graph_launches, uploads, graphs_idle;
const char* last_upload;
thread_local int context_depth;
thread_local bool capturing, capture_spoiled;

#define IN_CONTEXT if (!context_depth) return INVALID_CONTEXT
#define OUTSIDE_CAPTURE IN_CONTEXT; if (capturing) return capture_spoiled = true, CAPTURE_UNSUPPORTED

int count(int& counter, int change) {
    std::lock_guard lock(state);
    counter += change;
    return OK;
}

template <typename T>
int create(T** handle, T value = {}) {
    *handle = new T(value);
    return count(live_objects, 1);
}

template <typename T>
int destroy(T* handle) {
    delete handle;
    return count(live_objects, -1);
}

int allocate(char** address, size_t size, bool pinned) {
    OUTSIDE_CAPTURE;
    if (size == 0 || posix_memalign((void**)address, 256, size)) return INVALID_VALUE;
    memset(*address, 0xff, size);
    std::lock_guard lock(state);
    blocks[*address] = {size, pinned};
    return OK;
}

bool owns(const char* address, size_t size, bool pinned) {
    std::lock_guard lock(state);
    auto block = blocks.upper_bound(address);
    if (block == blocks.begin()) return false;
    --block;
    return block->second.pinned == pinned && address + size <= block->first + block->second.size;
}

int release(char* address, bool pinned) {
    OUTSIDE_CAPTURE;
    if (!owns(address, 1, pinned)) return INVALID_VALUE;
    std::lock_guard lock(state);
    memset(address, 0xff, blocks.at(address).size);
    blocks.erase(address);
    free(address);
    return OK;
}

int enqueue(Stream* stream, Work work) {
    IN_CONTEXT;
    if (!stream) return INVALID_VALUE;  // the default stream would serialise the whole device
    std::lock_guard lock(state);
    if (stream->capture) stream->capture->push_back(work);
    else stream->queue.push_back(work), ++stream->enqueued;
    return OK;
}

int run_until(Stream* stream, size_t position) {
    OUTSIDE_CAPTURE;
    std::lock_guard turn(running);
    while (stream && stream->finished < position) {
        std::unique_lock lock(state);
        const Work work = stream->queue.front();
        stream->queue.pop_front();
        lock.unlock();
        work();
        ++stream->finished;
    }
    return OK;
}

int setting(const char* name, int fallback) { return getenv(name) ? atoi(getenv(name)) : fallback; }

}  // namespace

extern "C" {

// For the tests' own questions.
int hostLiveResources() { return live_objects + blocks.size(); }
int hostGraphLaunches() { return graph_launches; }
int hostUploads() { return uploads; }
const char* hostLastUpload() { return last_upload; }  // where it was read from
void hostIdleGraphs(int idle) { graphs_idle = idle; }  // what remains of a frame is then the host's share

int cuInit(unsigned) { return setting("HOST_CUDA_INIT_ERROR", OK); }
int cuDriverGetVersion(int* version) { return *version = 13000, OK; }
int cuDeviceGetCount(int* devices) { return *devices = 1, OK; }
int cuDeviceGet(int* device, int) { return *device = 0, OK; }
int cuDeviceGetName(char* name, int size, int) { return snprintf(name, size, "Emulated GPU"), OK; }
int cuDeviceGetPCIBusId(char* text, int size, int) { return snprintf(text, size, "0000:01:00.0"), OK; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
    const int capability = setting("HOST_CUDA_CAPABILITY", 86);
    if (attribute == 18) return *value = setting("HOST_CUDA_INTEGRATED", 0), OK;
    if (attribute == 75) return *value = capability / 10, OK;
    if (attribute == 76) return *value = capability % 10, OK;
    return INVALID_VALUE;
}
int cuDeviceComputeCapability(int* major, int* minor, int) {
    return cuDeviceGetAttribute(major, 75, 0) | cuDeviceGetAttribute(minor, 76, 0);
}
int cuGetExportTable(const void**, const void*) { return NOT_FOUND; }  // NVRTC asks, for its cache
int cuGetErrorName(int, const char** text) { return *text = "emulated error", OK; }
int cuGetErrorString(int error, const char** text) { return cuGetErrorName(error, text); }

int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &blocks, OK; }
int cuDevicePrimaryCtxRelease_v2(int) { return OK; }
int cuCtxDetach(void*) { return context_depth = 0, OK; }  // pycuda, at exit
int cuCtxPushCurrent_v2(void* context) { return context == &blocks ? (++context_depth, OK) : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void** context) { IN_CONTEXT; return *context = &blocks, --context_depth, OK; }

int cuMemGetInfo_v2(size_t* available, size_t* total) { IN_CONTEXT; return *available = 6ull << 30, *total = 8ull << 30, OK; }
int cuMemAlloc_v2(char** address, size_t size) { return allocate(address, size, false); }
int cuMemFree_v2(char* address) { return release(address, false); }
int cuMemHostAlloc(char** address, size_t size, unsigned) { return allocate(address, size, true); }
int cuMemFreeHost(char* address) { return release(address, true); }
int cuMemHostRegister_v2(char* address, size_t size, unsigned) {
    OUTSIDE_CAPTURE;
    if (setting("HOST_CUDA_NO_REGISTER", 0)) return NOT_SUPPORTED;
    if (owns(address, 1, true)) return ALREADY_REGISTERED;
    std::lock_guard lock(state);
    blocks[address] = {size, true, true};
    return OK;
}
int cuMemHostUnregister(char* address) {
    OUTSIDE_CAPTURE;
    std::lock_guard lock(state);
    if (!blocks.count(address) || !blocks.at(address).registered) return NOT_REGISTERED;
    blocks.erase(address);
    return OK;
}
int cuMemcpyHtoDAsync_v2(char* device, const char* host, size_t size, Stream* stream) {
    if (!owns(device, size, false) || !owns(host, size, true)) return INVALID_VALUE;
    return enqueue(stream, [=] {
        if (!graphs_idle) memcpy(device, host, size);
        last_upload = host, ++uploads;
    });
}
int cuMemcpyDtoHAsync_v2(char* host, const char* device, size_t size, Stream* stream) {
    if (!owns(device, size, false) || !owns(host, size, true)) return INVALID_VALUE;
    return enqueue(stream, [=] { memcpy(host, device, size); });
}

int cuStreamCreate(Stream** stream, unsigned) { IN_CONTEXT; return create(stream); }
int cuStreamSynchronize(Stream* stream) { return run_until(stream, stream->enqueued); }
int cuStreamDestroy_v2(Stream* stream) { IN_CONTEXT; return destroy(stream); }
int cuEventCreate(Event** event, unsigned flags) { IN_CONTEXT; return create(event, Event{!(flags & 2)}); }
int cuEventRecord(Event* event, Stream* stream) {
    OUTSIDE_CAPTURE;
    if (event->timed) enqueue(stream, [at = event->moment = std::make_shared<Clock::time_point>()] { *at = Clock::now(); });
    return event->stream = stream, event->position = stream->enqueued, OK;
}
int cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    IN_CONTEXT;
    if (!start->moment || !end->moment) return INVALID_VALUE;
    if (end->stream->finished < end->position) return NOT_READY;
    return *milliseconds = std::chrono::duration<float, std::milli>(*end->moment - *start->moment).count(), OK;
}
int cuEventElapsedTime_v2(float* milliseconds, Event* start, Event* end) { return cuEventElapsedTime(milliseconds, start, end); }
int cuEventSynchronize(Event* event) { return run_until(event->stream, event->position); }
int cuEventDestroy_v2(Event* event) { IN_CONTEXT; return destroy(event); }

int cuModuleLoadData(void** module, const void* image) {
    OUTSIDE_CAPTURE;
    return memcmp(image, "\177ELF", 4) ? INVALID_VALUE : (*module = &kernels, OK);
}
int cuModuleGetFunction(Kernel** function, void* module, const char* name) {
    IN_CONTEXT;
    return module == &kernels && kernels.count(name) ? (*function = &kernels[name], OK) : NOT_FOUND;
}
int cuLaunchKernel(Kernel* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared, Stream* stream, void** args, void** extra) {
    const bool supported = grid_z == 1 && threads_y == 1 && threads_z == 1 && !shared && !extra;
    if (!supported || !grid_x || !grid_y || grid_y > 65535 || !threads || threads > 1024) return INVALID_VALUE;
    return enqueue(stream, (*function)({grid_x, grid_y}, threads, args[0]));
}
int cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
    return enqueue(stream, [=] { function(data); });
}

int cuStreamBeginCapture_v2(Stream* stream, int mode) {
    OUTSIDE_CAPTURE;
    if (mode != 1) return INVALID_VALUE;  // only thread-local capture leaves other threads alone
    capturing = true, capture_spoiled = false;
    return create(&stream->capture);
}
int cuStreamEndCapture(Stream* stream, Graph** graph) {
    if (!capturing) return INVALID_VALUE;
    *graph = stream->capture, stream->capture = nullptr, capturing = false;
    return capture_spoiled ? (destroy(*graph), *graph = nullptr, CAPTURE_INVALIDATED) : OK;
}
int cuGraphInstantiateWithFlags(Graph** ready, Graph* graph, unsigned long long) { IN_CONTEXT; return create(ready, *graph); }
int cuGraphLaunch(Graph* ready, Stream* stream) {
    OUTSIDE_CAPTURE;
    if (!graphs_idle)
        for (const Work& work : *ready) enqueue(stream, work);
    return count(graph_launches, 1);
}
int cuGraphDestroy(Graph* graph) { return destroy(graph); }
int cuGraphExecDestroy(Graph* ready) { return destroy(ready); }

// How cuda-bindings finds everything above.
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int* status) {
    Dl_info info;
    dladdr((void*)hostUploads, &info);
    void* library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    *function = dlsym(library, (std::string(name) + "_v2").c_str());
    if (!*function) *function = dlsym(library, name);
    if (status) *status = !*function;
    return OK;
}
}

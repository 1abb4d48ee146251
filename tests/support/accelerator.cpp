// An accelerator with two devices and nothing on them, plugged into torch as a vendor's is. Each thread has a current
// device, and its pinned memory is the heap's, with a note of the device that was current when it was allocated.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <map>
#include <mutex>
#include <utility>

namespace {
constexpr auto KIND = c10::DeviceType::PrivateUse1;
thread_local c10::DeviceIndex current = 0;
auto &lock = *new std::mutex;
auto &pinned = *new std::map<const void *, int>;

struct Guard : c10::impl::NoOpDeviceGuardImpl<KIND> {
    c10::Device getDevice() const override { return {KIND, current}; }
    void setDevice(c10::Device device) const override { current = device.index(); }
    void uncheckedSetDevice(c10::Device device) const noexcept override { current = device.index(); }
    c10::Device exchangeDevice(c10::Device to) const override { return {KIND, std::exchange(current, to.index())}; }
    c10::DeviceIndex deviceCount() const noexcept override { return 2; }
};

struct Allocator : c10::Allocator {
    c10::DataPtr allocate(size_t size) override {
        void *data = malloc(size + 1);
        std::lock_guard<std::mutex> held(lock);
        pinned[data] = current;
        return {data, data, release, c10::DeviceType::CPU};
    }
    static void release(void *data) {
        std::lock_guard<std::mutex> held(lock);
        pinned.erase(data);
        free(data);
    }
    void copy_data(void *to, const void *from, size_t size) const override { default_copy_data(to, from, size); }
};
}  // namespace

// -1 unless the memory is pinned.
extern "C" int device_of(const void *data) {
    std::lock_guard<std::mutex> held(lock);
    return pinned.count(data) ? pinned[data] : -1;
}

struct Hooks : at::PrivateUse1HooksInterface {
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    bool isPinnedPtr(const void *data) const override { return device_of(data) >= 0; }
    c10::Allocator *getPinnedMemoryAllocator() const override {
        static auto *allocator = new Allocator;
        return allocator;
    }
};

extern "C" void plug_in() {
    c10::impl::DeviceGuardImplRegistrar(KIND, new Guard);
    at::RegisterPrivateUse1HooksInterface(new Hooks);
}

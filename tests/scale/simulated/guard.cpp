// Lets a CPU build of torch hold tensors that claim "cuda" or "mps": device guards that do nothing, and hooks that
// say which was built. It must be loaded before torch is imported, since torch looks its hooks up only once.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>
#include <string_view>

template <c10::DeviceType type>
struct IdleGuard : c10::impl::NoOpDeviceGuardImpl<type> {
  c10::Device getDevice() const override { return {type, 0}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, getDevice()); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

static c10::impl::DeviceGuardImplRegistrar cuda_guard(c10::kCUDA, new IdleGuard<c10::kCUDA>());
static c10::impl::DeviceGuardImplRegistrar mps_guard(c10::kMPS, new IdleGuard<c10::kMPS>());

// torch allows one accelerator at a time, and autograd asks which it is.
static bool is_claimed(std::string_view kind) {
  const char* claimed = std::getenv("SIMULATED_DEVICE");
  return claimed && claimed == kind;
}

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return is_claimed("cuda"); }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

struct MPSHooks : MPSHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return is_claimed("mps"); }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};
REGISTER_MPS_HOOKS(MPSHooks);
}  // namespace at

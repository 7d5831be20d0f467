// Stands in for Horovod's CUDA kernels, so that the build needs no nvcc. They copy tensors into a
// fusion buffer, and scale them. hvd_detect sends whole buckets, and only sums.
#include <stdexcept>

#include "cuda_kernels.h"

namespace horovod {
namespace common {

static void RefuseToScale(double factor) {
  if (factor != 1.0) {
    throw std::logic_error("this build of Horovod cannot scale a tensor on a GPU. Leave out "
                           "prescale_factor and postscale_factor, and multiply it yourself.");
  }
}

static void Copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  cudaError_t status = cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
  if (status != cudaSuccess) throw std::logic_error(cudaGetErrorString(status));
}

void BatchedD2DMemcpyCudaImpl(BatchedD2DParams& copies, int count, cudaStream_t stream) {
  for (int i = 0; i < count; ++i) Copy(copies.out[i], copies.in[i], copies.sizes[i], stream);
}

void BatchedScaledD2DMemcpyCudaImpl(BatchedD2DParams& copies, int count, double factor, DataType,
                                    cudaStream_t stream) {
  RefuseToScale(factor);
  BatchedD2DMemcpyCudaImpl(copies, count, stream);
}

void ScaleBufferCudaImpl(const void* from, void* to, const int64_t count, double factor,
                         DataType type, cudaStream_t stream) {
  RefuseToScale(factor);
  if (to != from) Copy(to, from, count * DataType_Size(type), stream);
}

}  // namespace common
}  // namespace horovod

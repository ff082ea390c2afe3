// initcheck does not see what TMA stores, so it wrongly reports this program's last copy.
#include <cuda/ptx>

constexpr int kValues = 32;

__global__ void store(int* out) {
  __shared__ alignas(16) int values[kValues];
  values[threadIdx.x] = 1;
  cuda::ptx::fence_proxy_async();
  __syncthreads();
  if (threadIdx.x > 0) return;
  cuda::ptx::cp_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared, out, values,
                           sizeof(values));
  cuda::ptx::cp_async_bulk_commit_group();
  cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>());
}

int main() {
  int found[kValues] = {};
  int* out = nullptr;
  cudaMalloc(&out, sizeof(found));
  store<<<1, kValues>>>(out);
  cudaMemcpy(found, out, sizeof(found), cudaMemcpyDeviceToHost);
  cudaFree(out);
  return found[0] == 1 && found[kValues - 1] == 1 ? 0 : 1;
}

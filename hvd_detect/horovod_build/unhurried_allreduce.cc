// MPI_Allreduce for Horovod's controller, which asks its peers in every cycle what they have ready.
// MPI spins while it waits for them, and so takes half of a core from the thread that feeds the GPU.
#include <chrono>
#include <thread>

#include <mpi.h>

static int UnhurriedAllreduce(const void* given, void* result, int count, MPI_Datatype type,
                              MPI_Op operation, MPI_Comm ranks) {
  using namespace std::chrono;
  MPI_Request request;
  int status = MPI_Iallreduce(given, result, count, type, operation, ranks, &request);
  // Peers that are already waiting answer within this time.
  const auto patience_ends = steady_clock::now() + microseconds(10);
  for (int is_done = 0; status == MPI_SUCCESS;) {
    // One call may only take a message in, and the next act on it.
    for (int call = 0; call < 4 && status == MPI_SUCCESS && !is_done; ++call) {
      status = MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
    }
    if (is_done) break;
    if (steady_clock::now() > patience_ends) std::this_thread::sleep_for(microseconds(100));
  }
  return status;
}

#pragma once

namespace isoloss::engine::comm {

// Limits the intra-op threads of the calling thread alone. at::set_num_threads would also set the process's default.
void limit_intra_op_threads(int threads);

}  // namespace isoloss::engine::comm

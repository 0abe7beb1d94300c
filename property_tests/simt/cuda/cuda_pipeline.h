#pragma once

// NOLINTBEGIN(readability-identifier-naming)
#include "../simt.h"

// A thread has one group of copies at a time.
#define __pipeline_memcpy_async ::isoloss::simt::copy_later
#define __pipeline_commit()
#define __pipeline_wait_prior(groups) ::isoloss::simt::await_copies(__FILE__, __LINE__)
// NOLINTEND(readability-identifier-naming)

#include "isoloss/engine/comm/call.h"

#include <c10/core/InferenceMode.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <utility>

namespace isoloss::engine::comm {
namespace {

bool is_message(const Call& call) { return call.kind == Kind::kSend || call.kind == Kind::kRecv; }

// Gloo and NCCL move flat buffers, so only the number of elements has to match.
void deliver(const at::Tensor& from, const at::Tensor& to) { to.copy_(from.reshape(to.sizes())); }

// Computed once and in rank order, so the result depends neither on the rank nor on who arrived first.
at::Tensor reduce(std::span<Call* const> calls) {
  at::Tensor result = calls.front()->tensor.clone();
  for (const Call* call : calls.subspan(1)) {
    const at::Tensor next = call->tensor.reshape(result.sizes()).to(result.device());
    if (call->kind == Kind::kSum) {
      result.add_(next);
    } else {
      result = call->kind == Kind::kMax ? result.maximum(next) : result.minimum(next);
    }
  }
  return result;
}

std::string describe_operation(const Call& call) {
  if (call.kind == Kind::kBarrier) return "barrier()";
  const std::string data = c10::str(call.tensor.scalar_type(), "[", call.tensor.numel(), "]");
  switch (call.kind) {
    case Kind::kSum:
      return c10::str("allreduce(sum of ", data, ")");
    case Kind::kMax:
      return c10::str("allreduce(max of ", data, ")");
    case Kind::kMin:
      return c10::str("allreduce(min of ", data, ")");
    case Kind::kBroadcast:
      return c10::str("broadcast(", data, " from rank ", call.source, ")");
    case Kind::kSend:
      return c10::str("send(", data, " to rank ", call.destination, ", tag ", call.tag, ")");
    case Kind::kRecv:
      return c10::str("recv(", data, " from rank ", call.source, ", tag ", call.tag, ")");
    default:
      return c10::str("allgather(", data, ")");
  }
}

}  // namespace

std::vector<int> parties(const Call& call) {
  return is_message(call) ? std::vector{call.source, call.destination} : *call.members;
}

bool meet(const Call& a, const Call& b) {
  if (is_message(a) != is_message(b) || (a.members != b.members && *a.members != *b.members)) return false;
  return !is_message(a) || (a.source == b.source && a.destination == b.destination && a.tag == b.tag);
}

bool agree(const Call& a, const Call& b) {
  if (!is_message(a) && (a.kind != b.kind || a.source != b.source)) return false;
  return a.kind == Kind::kBarrier ||
         (a.tensor.scalar_type() == b.tensor.scalar_type() && a.tensor.numel() == b.tensor.numel());
}

void complete(std::span<Call* const> calls) {
  // One rank's thread writes for all, and only this mode may write to both parameters and inference tensors.
  const c10::InferenceMode no_autograd;
  const Call& first = *calls.front();
  switch (first.kind) {
    case Kind::kSum:
    case Kind::kMax:
    case Kind::kMin: {
      const at::Tensor result = reduce(calls);
      for (const Call* call : calls) deliver(result, call->tensor);
      break;
    }
    case Kind::kBroadcast: {
      const Call* root = calls[std::ranges::find(*first.members, first.source) - first.members->begin()];
      for (const Call* call : calls) {
        if (call != root) deliver(root->tensor, call->tensor);
      }
      break;
    }
    case Kind::kAllgather:
      for (const Call* call : calls) {
        for (size_t i = 0; i < calls.size(); ++i) deliver(calls[i]->tensor, call->gathered[i]);
      }
      break;
    case Kind::kSend:
    case Kind::kRecv:
      deliver(first.tensor, calls.back()->tensor);
      break;
    case Kind::kBarrier:
      break;
  }
}

std::string describe_ranks(const std::vector<int>& ranks) {
  return c10::str(ranks.size() == 1 ? "rank " : "ranks ", c10::Join(", ", ranks));
}

std::string describe(const Call& call, int world_size) {
  const bool whole_run = std::cmp_equal(call.members->size(), world_size) && std::ranges::is_sorted(*call.members);
  return describe_operation(call) + (whole_run ? "" : " in the group of " + describe_ranks(*call.members));
}

}  // namespace isoloss::engine::comm

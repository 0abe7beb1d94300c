# shellcheck shell=bash disable=SC2154
# The CMake build in build/.

# One job a core, as far as the memory allows 2 GiB for each: a file that includes Torch takes most of that.
job_count() {
  if [[ -n ${ISOLOSS_JOBS:-} ]]; then
    [[ $ISOLOSS_JOBS =~ ^[1-9][0-9]*$ ]] || fail "ISOLOSS_JOBS must be a positive integer, but is $ISOLOSS_JOBS"
    echo "$ISOLOSS_JOBS"
    return
  fi
  local bytes file limit cores jobs
  bytes=$(($(sed -n 's/^MemAvailable: *\([0-9]*\).*/\1/p' /proc/meminfo) * 1024))
  for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    limit=$(cat "$file" 2>/dev/null) || continue
    if [[ $limit =~ ^[0-9]+$ ]] && ((limit < bytes)); then bytes=$limit; fi
  done
  # nproc obeys OpenMP's variables, which are meant for the training run.
  cores=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)
  jobs=$((bytes >> 31))
  echo $((jobs < 1 ? 1 : jobs < cores ? jobs : cores))
}

configure_build() {
  local want
  want=$(printf '%s\n' "$root" "$venv"/lib/*/site-packages/torch-*.dist-info | digest)
  stamped "$state/configured" "$want" && [[ -f $build/build.ninja && -f $build/CMakeCache.txt ]] && return

  say "configuring $build"
  # The checkout has moved or torch has changed. Ninja would miss the latter: uv's files keep the times of its cache.
  # Removing CMakeFiles drops the precompiled header, and with it every object that uses Torch.
  rm -rf "$state/configured" "$build/CMakeCache.txt" "$build/CMakeFiles"
  cmake -S "$root" -B "$build" -G Ninja </dev/null >&2 || fail "CMake could not configure $build: see its message above"
  stamp "$state/configured" "$want"
}

# build_target TARGET
build_target() {
  local jobs
  configure_build
  [[ $(ninja -C "$build" -n "$1" 2>&1) != *'ninja: no work to do.' ]] || return 0

  jobs=$(job_count) || exit
  say "building $1 with $jobs jobs"
  ninja -C "$build" -j "$jobs" "$1" </dev/null >&2 ||
    fail "$1 did not build: see the message above; if the compiler was killed, set ISOLOSS_JOBS=1"
}

# shellcheck shell=bash disable=SC2154
# System packages, through apt.

# cmake/Dependencies.cmake fetches those that the distribution lacks.
libraries=(libhwy-dev librapidcheck-dev nlohmann-json3-dev libcli11-dev libfmt-dev libgtest-dev libgmock-dev
  libbenchmark-dev libboost-context-dev libpugixml-dev libtomlplusplus-dev libkainjow-mustache-dev)

has() { command -v "$1" >/dev/null; }

installed() { [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }

# offered PACKAGE: whether apt has a release that we can use.
offered() {
  local version oldest=0~
  [[ $1 != libhwy-dev ]] || oldest=1.0
  version=$(LC_ALL=C apt-cache policy "$1" 2>/dev/null | sed -n 's/^ *Candidate: \([0-9].*\)/\1/p' | head -n 1)
  [[ -n $version ]] && dpkg --compare-versions "$version" ge "$oldest"
}

apt_get() {
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300 "$@"
}

# apt_update PACKAGE... refreshes apt's lists, for the sake of these packages.
apt_update() {
  say "missing system packages: $*"
  has apt-get || fail "this system has no apt-get: install its equivalents of $*"
  ((EUID == 0)) || { has sudo && { sudo -n true 2>/dev/null || sudo -v; }; } ||
    fail "neither root nor sudo is at hand: have root run 'apt-get install $*'"
  # One unreachable source must not stop an installation that the others can serve.
  apt_get update || say "apt-get update failed: going on with the package lists at hand"
}

apt_install() {
  say "installing system packages: $*"
  apt_get install -y --no-install-recommends "$@" || fail "apt-get could not install $*: see its message above"
}

# require_programs PROGRAM:PACKAGE... is for what only some scripts need.
require_programs() {
  local pair wanted=()
  for pair; do
    has "${pair%%:*}" || wanted+=("${pair#*:}")
  done
  ((${#wanted[@]} == 0)) || { apt_update "${wanted[@]}" && apt_install "${wanted[@]}"; }
}

missing_tools() {
  has "${CXX:-g++}" || echo g++
  has cmake || echo cmake
  has ninja || echo ninja-build
  has ccache || echo ccache
  "${PYTHON:-python3}" -c 'import ensurepip' 2>/dev/null || echo python3-venv
  # DeepSpeed compiles an extension when it first communicates on a CPU.
  "${PYTHON:-python3}" -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null ||
    echo python3-dev
  ! has dpkg-query || installed ca-certificates || echo ca-certificates
}

set_up_packages() {
  local want library wanted=() absent=()
  want=$(digest <"${BASH_SOURCE[0]}")
  # The checkout may have come from another machine, stamps and all.
  stamped "$state/packages" "$want" && has cmake && has ninja && return

  [[ -z ${PYTHON:-} ]] || has "$PYTHON" || fail "PYTHON must name an interpreter, but is $PYTHON"
  mapfile -t wanted < <(missing_tools)
  if has apt-get; then
    for library in "${libraries[@]}"; do
      installed "$library" || absent+=("$library")
    done
  fi
  if ((${#wanted[@]} + ${#absent[@]})); then
    apt_update "${wanted[@]}" "${absent[@]}"
    for library in "${absent[@]}"; do
      if offered "$library"; then
        wanted+=("$library")
      else
        say "apt has no usable $library: CMake will fetch its source"
        # Without package lists nothing is on offer, and that must not be stamped as settled.
        offered libgtest-dev || fail "apt has no package lists: check the network and 'apt-get update'"
      fi
    done
    ((${#wanted[@]} == 0)) || apt_install "${wanted[@]}"
  fi
  stamp "$state/packages" "$want"
}

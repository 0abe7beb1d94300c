# shellcheck shell=bash
# What the scripts share: failure, the lock and the stamps. Each stage of the set-up is a file beside this one.
#
# A stage writes its stamp last, so the next call resumes one that failed or was interrupted.
set -euo pipefail

root=$(dirname "$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")")
venv=$root/.venv
build=$root/build
state=$build/.setup

say() { printf 'isoloss: %s\n' "$*" >&2; }

fail() {
  say "set-up failed: $*"
  exit 3
}

digest() { sha256sum | cut -d ' ' -f 1; }

# stamped FILE VALUE
stamped() { [[ -f $1 && $(<"$1") == "$2" ]]; }

# stamp FILE VALUE
stamp() { printf '%s\n' "$2" >"$1" || fail "cannot write $1"; }

# lock NAME holds that lock until unlock, or until this process and its children have ended.
lock() {
  { mkdir -p "$state" && : >>"$state/$1.lock"; } 2>/dev/null || fail "cannot write to $build: check its owner and mode"
  exec 9>>"$state/$1.lock"
  # A call with nothing to do holds the lock for a moment, which is not worth a line.
  flock -w 5 9 && return
  say "waiting for another set-up in $root"
  flock 9 || fail "cannot lock $state/$1.lock"
}

unlock() { exec 9>&-; }

# shellcheck source-path=SCRIPTDIR
source "$root/scripts/lib/packages.sh"
source "$root/scripts/lib/venv.sh"
source "$root/scripts/lib/build.sh"

# Takes the lock, and leaves it to the caller to build and to unlock. Standard input and output stay the program's.
set_up() {
  lock setup
  set_up_packages </dev/null >&2
  set_up_venv </dev/null >&2
}

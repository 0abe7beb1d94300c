# shellcheck shell=bash disable=SC2154
# .venv: torch, the frameworks, the development tools, and python/ on the import path.

# Runs uv against the index that pip would use, since uv reads none of pip's settings.
uv() (
  local pip_name uv_name value
  while read -r pip_name uv_name; do
    value=$(printenv "$uv_name" || printenv "PIP_$(tr a-z- A-Z_ <<<"$pip_name")" ||
      "$venv/bin/python" -m pip config list 2>/dev/null | sed -n "s/^global\.$pip_name='\(.*\)'$/\1/p") || true
    [[ -z $value ]] || export "$uv_name=$value"
  done <<<$'index-url UV_DEFAULT_INDEX\nextra-index-url UV_INDEX\ncert SSL_CERT_FILE'
  export UV_HTTP_TIMEOUT=${UV_HTTP_TIMEOUT:-${PIP_DEFAULT_TIMEOUT:-180}} UV_PYTHON_DOWNLOADS=never
  exec "$venv/bin/uv" "$@"
)

# site_packages ENV
site_packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

torch_version() { "$venv/bin/python" -c 'from importlib.metadata import version; print(version("torch"))'; }

# byte_compile ENV. Under PYTHONDONTWRITEBYTECODE, every worker would otherwise compile its framework anew.
byte_compile() {
  say "byte-compiling $1"
  # Status 1 is expected: some packages ship templates and files for other Python versions.
  "$1/bin/python" -W ignore -m compileall -qq -j 0 -x '/site-packages/.*/tests/' "$(site_packages "$1")" ||
    (($? == 1)) || fail "byte-compiling $1 was cut short"
}

create_venv() {
  local python=${PYTHON:-python3}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    fail "isoloss needs Python 3.10 or later, but $python is $("$python" -V 2>&1): set PYTHON to a newer one"
  say "creating $venv"
  "$python" -m venv --clear "$venv" || fail "$python could not create $venv: see its message above"
}

# What an editable install would leave, without a build back end to fetch and run.
link_package() {
  printf '%s\n' "$root/python" >"$(site_packages "$venv")/isoloss.pth" || return
  # The shell runs the second line and Python skips it: a #! line cannot hold a path with spaces.
  cat >"$venv/bin/isoloss" <<'LAUNCHER' && chmod +x "$venv/bin/isoloss"
#!/bin/sh
''':'; exec "$(dirname -- "$(realpath -- "$0")")/python" "$0" "$@" #'''
import sys

from isoloss.__main__ import main

sys.exit(main())
LAUNCHER
}

set_up_venv() {
  local want
  want=$({ echo "$root" && cat "$root"/requirements/*.txt "${BASH_SOURCE[0]}"; } | digest)
  stamped "$venv/.isoloss-stamp" "$want" && [[ -x $venv/bin/python && -x $venv/bin/isoloss ]] && return

  rm -f "$venv/.isoloss-stamp"
  "$venv/bin/python" -m pip --version &>/dev/null || create_venv
  if ! "$venv/bin/uv" --version &>/dev/null; then
    say "installing uv"
    "$venv/bin/python" -m pip install -q --disable-pip-version-check --force-reinstall uv ||
      fail "pip could not install uv: check the network and PIP_INDEX_URL"
  fi
  say "installing torch and the frameworks into $venv (about 6 GB)"
  (cd "$root/requirements" && uv pip install --python "$venv/bin/python" -r frameworks.txt -r development.txt) ||
    fail "uv could not install requirements/*.txt: see its message above; check the network and the free disk space"
  link_package || fail "cannot write to $venv"
  byte_compile "$venv"
  stamp "$venv/.isoloss-stamp" "$want"
}

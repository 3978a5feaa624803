# What the checks on real projects share: a scratch folder, shippy's programs, checkouts and a box.
# `top` is the repository's root.
work=$(mktemp -d)
cargo_home=${CARGO_HOME:-$HOME/.cargo}
box=
finish() {
    [ $? = 0 ] || [ -z "$box" ] || grep -v ' matched$' "$work/box.log" >&2
    [ -z "$box" ] || { kill "$box"; wait; }
    rm -rf --one-file-system "$work"
}
trap finish EXIT
step() { printf '\n== %s\n' "$*"; }

install_shippy() {
    if [ -z "${PROGRAMS:-}" ]; then
        step "Building shippy"
        cargo install --quiet --locked --path "$top" --root "$work" 2>&1 | { grep -v 'to your PATH' || true; }
    fi
    export PATH=${PROGRAMS:-$work/bin}:$PATH
    # The builds under test must not inherit it.
    export -n PROGRAMS
}

# extract NAME@VERSION|FOLDER CHECKOUT...
extract() {
    local project=$1 archives checkout
    step "Unpacking $project"
    if [ -d "$project" ]; then
        archives=("$work/project.tar")
        tar -cf "${archives[0]}" -C "$project" --exclude=./target --exclude=./.git .
    else
        (cd / && cargo info --quiet "$project" >/dev/null)
        archives=("$cargo_home"/registry/cache/*/"${project/@/-}.crate")
    fi
    for checkout in "${@:2}"; do
        mkdir -p "$checkout"
        tar -xf "${archives[0]}" -C "$checkout" --strip-components=1 --touch
    done
}

# The same, and fetches the project's dependencies.
unpack() {
    extract "$@"
    (cd "$2" && cargo fetch --quiet --locked --target "$(rustc --print host-tuple)")
}

start_box() {
    step "Starting a box"
    mkfifo "$work/ready"
    shippy-box "$work/box" --listen 127.0.0.1:0 >"$work/ready" 2>"$work/box.log" &
    box=$!
    read -r _ SHIPPY_SERVER <"$work/ready" || { box=; cat "$work/box.log"; exit 1; }
    export SHIPPY_SERVER
}
ctl() { shippyctl --socket "$work/box/control.sock" "$@"; }

# build PRINCIPAL CHECKOUT [CARGO ARGUMENTS...]: with TRUSTED set, the new principal is trusted.
build() {
    ctl principal add "$1" ${TRUSTED:+--trusted}
    (cd "$2" && SHIPPY_TOKEN=$(ctl token new "$1") SHIPPY_DIR=$work/$1.store SHIPPY_REPORT=$work/$1.json \
        shippy build --locked "${@:3}" 2>&1 | grep -E '^(error|shippy:| +Finished)')
}

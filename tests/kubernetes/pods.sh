# shellcheck shell=bash disable=SC2154
# What the checks on pods share. `here` is this folder, and `work` a scratch folder that anyone may pass through.

# The node's id for root in a pod.
first_id=1048576
# The box's address, in a network that has no way out.
box_address=192.0.2.1
runtime=(crun --root "$work/crun")
pods=()

step() { printf '\n== %s (%d s)\n' "$*" "$SECONDS"; }
never() { ! "$@"; }
await() {
    local until=$((SECONDS + ${PATIENCE:-120}))
    until "$@" >/dev/null 2>&1; do [ $SECONDS -lt $until ] && sleep 0.5 || return; done
}

# render FOLDER: prints what kustomize makes of it, as one JSON array.
render() { kubectl kustomize "$1" | kubectl label --local -f - none- -o json | jq -s .; }

# overlay FOLDER SETTINGS [LINES...]: writes an overlay as the manual has it, with that shippy-worker.toml.
overlay() {
    local base
    mkdir -p "$1"
    base=$(realpath --relative-to "$1" "$here/../../daemons/worker/kubernetes")
    echo "$2" >"$1/shippy-worker.toml"
    cp "$work/certificate.pem" "$1/ca.pem"
    printf '%s\n' "resources: [$base]" "configMapGenerator:" "  - name: shippy-worker" "    behavior: merge" \
        "    literals: [url=https://$box_address:7447]" "    files: [shippy-worker.toml, ca.pem]" \
        "${@:3}" | sed "s|BASE|$base|" >"$1/kustomization.yaml"
}

certify() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=box \
        -addext "subjectAltName=IP:$box_address" -addext basicConstraints=CA:FALSE \
        -keyout "$work/key.pem" -out "$work/certificate.pem" 2>/dev/null
}

# unpack_image ARCHIVE RELEASE FOLDER: makes FOLDER/rootfs, owned by a pod's ids, and FOLDER/image.json.
unpack_image() {
    local ids=0:$first_id:65536
    mkdir "$3.layout"
    tar -xf "$1" -C "$3.layout"
    umoci unpack --uid-map "$ids" --gid-map "$ids" --image "$3.layout:$2" "$3"
    skopeo inspect --config "oci:$3.layout:$2" >"$3/image.json"
    rm -r "$3.layout"
    chmod 755 "$3"
}

# within IMAGE COMMAND...: runs it with the compilers and libraries of that unpacked image, as on a client's machine.
within() {
    # shellcheck disable=SC2016
    unshare --mount sh -ec '
        for path in /etc/alternatives /etc/ld.so.cache /etc/debian_version /usr; do mount --bind "$0$path" "$path"; done
        exec "$@"' "$1/rootfs" "${@:2}"
}

# prepare_pod NAME MANIFESTS IMAGE [JQ FILTER]: makes the volumes and the runtime's configuration in $work/NAME.
prepare_pod() {
    local bundle=$work/$1 file profile mode
    local pod='.[] | select(.kind == "Deployment").spec.template.spec'
    mkdir -m 755 "$bundle" "$bundle"/{config,token}
    mkdir -m 777 "$bundle/state"
    echo "127.0.0.1 localhost $1" >"$bundle/hosts"
    for file in $(jq -r '.[] | select(.kind == "ConfigMap").data | keys[]' "$2"); do
        jq -j --arg file "$file" '.[] | select(.kind == "ConfigMap").data[$file]' "$2" >"$bundle/config/$file"
    done
    mode=$(jq "$pod.volumes[].secret | values | .defaultMode // 420" "$2")
    install -m "$(printf %o "$mode")" "$work/token" "$bundle/token/token"
    chown -R "$first_id:$first_id" "$bundle"/*
    profile=$(jq -r "$pod.securityContext.seccompProfile.localhostProfile" "$2")
    jq -f "$here/runtime-spec.jq" --arg bundle "$bundle" --arg root "$3/rootfs" --argjson first_id $first_id \
        --argjson image "$(<"$3/image.json")" --argjson profile "$(<"$node/$profile")" "$2" |
        jq "${4:-.}" >"$bundle/config.json"
    cp "$2" "$bundle/manifests.json"
}

make_network() {
    ip link set lo up
    ip link add pods type bridge
    ip address add "$box_address/24" dev pods
    ip link set pods up
}

# start_pod NAME: its log is $work/NAME/log.
start_pod() {
    local pid link=pod${#pods[@]}
    pods+=("$1")
    "${runtime[@]}" create --bundle "$work/$1" --pid-file "$work/$1/pid" "$1" </dev/null >>"$work/$1/log" 2>&1
    pid=$(<"$work/$1/pid")
    ip link add "$link" type veth peer name eth0 netns "$pid"
    ip link set "$link" master pods up
    printf '%s\n' "link set lo up" "address add ${box_address%.*}.$((10 + ${#pods[@]}))/24 dev eth0" "link set eth0 up" |
        nsenter --target "$pid" --net ip -batch -
    "${runtime[@]}" start "$1"
}

in_pod() { "${runtime[@]}" exec "$@" </dev/null; }
has_stopped() { "${runtime[@]}" state "$1" | jq -e '.status == "stopped"' >/dev/null; }

# probe NAME startup|liveness|readiness
probe() {
    local command
    mapfile -t command < <(jq -r ".[] | select(.kind == \"Deployment\").spec.template.spec.containers[0].$2Probe.exec.command[]" \
        "$work/$1/manifests.json")
    in_pod "$1" "${command[@]}"
}

# start_box IMAGE SETTINGS: a box that runs nothing itself, and the token for its workers.
start_box() {
    printf '%s\n' "exec.local = false" "$2" "[tls]" 'certificate = "certificate.pem"' 'key = "key.pem"' >"$work/box.toml"
    # shellcheck disable=SC2016
    within "$1" sh -c 'echo $$ >"$0"; exec "$@"' "$work/box.pid" \
        "$programs/shippy-box" "$work/box" --listen "$box_address:7447" --config "$work/box.toml" >"$work/box.log" 2>&1 &
    await grep -q '^ready ' "$work/box.log"
    [ -f "$work/token" ] || ctl worker add pods >"$work/token"
}
ctl() { "$programs/shippyctl" --socket "$work/box/control.sock" "$@"; }

# build IMAGE PRINCIPAL CHECKOUT ARGUMENTS...: runs shippy for that principal, which has a store of its own.
build() {
    [ -f "$work/$2.token" ] || { ctl principal add "$2" && ctl token new "$2" >"$work/$2.token"; }
    SHIPPY_SERVER=https://$box_address:7447 SHIPPY_CA_FILE=$work/certificate.pem SHIPPY_TOKEN=$(<"$work/$2.token") \
        SHIPPY_DIR=$work/$2.store SHIPPY_REPORT=$work/$2.json \
        within "$1" env -C "$3" "$programs/shippy" "${@:4}" --offline 2>&1
}

# all_from_the_box PRINCIPAL: whether the box had every unit of its last build. Prints those that it did not take.
all_from_the_box() {
    jq -c '.units[] | select(.outcome != "box")' "$work/$1.json"
    jq -e '.units | any(.outcome == "box") and all(.outcome == "box" or (.reason | test("quicker to run than to download")))' \
        "$work/$1.json" >/dev/null
}

stop_everything() {
    local status=$? pod
    set +e
    trap - ERR
    [ $status = 0 ] || { ctl status; ctl worker list; tail -n 25 "$work/box.log" "$work"/*/log; } >&2
    for pod in "${pods[@]}"; do "${runtime[@]}" delete --force "$pod"; done
    cat "$work"/*.pid 2>/dev/null | xargs -r kill
    wait
    return $status
}

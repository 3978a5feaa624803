# Stands in for the kubelet and the container runtime: turns the Deployment into an OCI runtime configuration.
# It stops at any setting that it does not know, so that none is left out unnoticed.
#
# Input: the rendered manifests, as an array. $image: the image's configuration. $profile: the seccomp profile.
# $bundle: the pod's folder. $root: its root file system. $first_id: the node's id for the pod's root.
def only($known): (keys - $known) as $rest | if $rest == [] then . else error("unknown settings: \($rest)") end;
def mount($destination; $type; $options): {$destination, $type, source: $type, options: (["nosuid", "noexec"] + $options)};
def bind($destination; $source; $mode): {$destination, type: "bind", $source, options: ["rbind", "rprivate", $mode]};
def bytes: capture("^(?<n>[0-9]+)(?<unit>[MG])i$") | (.n | tonumber) * {M: 1048576, G: 1073741824}[.unit];

(.[] | select(.kind == "ConfigMap").data) as $settings
| (.[] | select(.kind == "Deployment").spec.template.spec
    | only(["automountServiceAccountToken", "containers", "enableServiceLinks", "hostUsers", "nodeSelector",
        "securityContext", "terminationGracePeriodSeconds", "volumes"])) as $pod
| ($pod.securityContext | only(["appArmorProfile", "seccompProfile"])) as $profiles
| ($pod.containers[0] | only(["args", "env", "image", "livenessProbe", "name", "readinessProbe", "resources",
    "securityContext", "startupProbe", "volumeMounts"])) as $container
| ($container.securityContext | only(["allowPrivilegeEscalation", "capabilities", "procMount",
    "readOnlyRootFilesystem", "runAsGroup", "runAsUser"])) as $security
| ($container.env | map({key: .name, value: (.value // $settings[.valueFrom.configMapKeyRef.key])}) | from_entries) as $env
| ($security.capabilities | if .drop == ["ALL"] then .add | map("CAP_" + .) else error("capabilities are kept") end) as $caps
| [{containerID: 0, hostID: $first_id, size: 65536}] as $ids
| if $pod.hostUsers != false then error("the pod has no user namespace") else . end
| {
    ociVersion: "1.1.0",
    hostname: ($bundle | split("/") | last),
    root: {path: $root, readonly: $security.readOnlyRootFilesystem},
    process: ({
        cwd: $image.config.WorkingDir,
        args: ($image.config.Entrypoint + ($container.args | map(gsub("\\$\\((?<name>\\w+)\\)"; $env[.name])))),
        env: ($image.config.Env + ($env | to_entries | map("\(.key)=\(.value)"))),
        user: {uid: $security.runAsUser, gid: $security.runAsGroup},
        noNewPrivileges: ($security.allowPrivilegeEscalation == false),
        capabilities: {bounding: $caps, effective: $caps, permitted: $caps}
    } + if $profiles.appArmorProfile then {apparmorProfile: $profiles.appArmorProfile.localhostProfile} else {} end),
    mounts: ([
        mount("/proc"; "proc"; ["nodev"]),
        mount("/dev"; "tmpfs"; ["mode=755", "size=65536k"]),
        mount("/dev/pts"; "devpts"; ["newinstance", "ptmxmode=0666"]),
        mount("/dev/shm"; "tmpfs"; ["nodev", "mode=1777", "size=65536k"]),
        mount("/sys"; "sysfs"; ["nodev", "ro"]),
        mount("/sys/fs/cgroup"; "cgroup"; ["nodev", "ro"]),
        bind("/etc/hosts"; "\($bundle)/hosts"; "ro")
    ] + ($container.volumeMounts | map(bind(.mountPath; "\($bundle)/\(.name)"; if .readOnly then "ro" else "rw" end)))),
    linux: ({
        namespaces: (["user", "mount", "pid", "network", "ipc", "uts", "cgroup"] | map({type: .})),
        uidMappings: $ids,
        gidMappings: $ids,
        seccomp: $profile,
        # The kubelet has the kernel kill a whole container when it runs out of memory.
        resources: {memory: {limit: ($container.resources.limits.memory | bytes)}, unified: {"memory.oom.group": "1"}}
    } + if $security.procMount == "Unmasked" then {} else {maskedPaths: ["/proc/keys"], readonlyPaths: ["/proc/sys"]} end)
}

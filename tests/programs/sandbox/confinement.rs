//! What a run can see and do.

use nix::libc::{self, c_int, c_long};

use crate::harness::sandbox::{Depth, Helper, OUT, Run};

fn errno(number: c_int) -> String {
    format!("errno {number}")
}

/// Acts, each with what it must print.
struct Expected(Vec<(String, String)>);

impl Expected {
    fn of<A: ToString, B: ToString>(pairs: impl IntoIterator<Item = (A, B)>) -> Self {
        Self(pairs.into_iter().map(|(act, line)| (act.to_string(), line.to_string())).collect())
    }

    fn all(line: &str, acts: impl IntoIterator<Item = impl ToString>) -> Self {
        Self::of(acts.into_iter().map(|act| (act, line)))
    }

    fn acts(&self) -> Vec<&str> {
        self.0.iter().map(|(act, _)| act.as_str()).chain(["fail"]).collect()
    }

    #[track_caller]
    fn of_run(&self, run: &Run) {
        let printed = run.complains();
        assert_eq!(printed.len(), self.0.len(), "{printed:?}");
        for ((act, expected), printed) in self.0.iter().zip(&printed) {
            assert_eq!(printed, expected, "{act}");
        }
    }

    #[track_caller]
    fn of_a_script(&self) {
        self.of_run(&Helper::start().script(&self.acts()));
    }
}

#[test]
fn a_run_finds_its_own_inputs_and_no_others() {
    let helper = Helper::with("exec.slots = 2");
    let other = helper.script(&[format!("write /tmp/left x\nwrite {OUT}/left x\nwait")]);
    let other = other.input("source/theirs", "secret");
    let _neighbour = other.begin();
    let left = format!("/proc/{}/root{OUT}/left", super::ending::started(&helper));
    crate::harness::eventually("the neighbour has written", || std::fs::exists(&left).unwrap());
    let expected = Expected::of([
        ("list /shippy-run/source", "mine".to_owned()),
        ("list /shippy-run/registry", String::new()),
        ("list /shippy-run/target", "out probe".into()),
        (&format!("list {OUT}"), String::new()),
        ("list /tmp", String::new()),
        ("list ../..", root_listing()),
        (&format!("read {}/source/theirs", other.stage.display()), errno(libc::ENOENT)),
    ]);
    expected.of_run(&helper.script(&expected.acts()).input("source/mine", ""));
}

fn root_listing() -> String {
    let machines = ["bin", "lib", "lib32", "lib64", "libx32", "sbin", "usr"].into_iter();
    let machines = machines.filter(|name| std::path::Path::new("/").join(name).exists());
    let mut names: Vec<_> = machines.chain(["dev", "etc", "proc", "shippy-run", "tmp"]).collect();
    names.sort_unstable();
    names.join(" ")
}

#[test]
fn a_run_sees_nothing_of_the_machine_but_its_system() {
    let helper = Helper::start();
    let acts = [
        "list /etc",
        "list /dev",
        "list /shippy-run/home",
        "pid",
        "list /proc",
        "variables",
        "fail",
    ];
    let [etc, dev, home, pid, proc, variables] =
        helper.script(&acts).complains().try_into().unwrap();

    let on_some_systems = ["alpine-release", "alternatives", "arch-release", "debian_version"];
    let etc = Vec::from_iter(etc.split(' ').filter(|name| !on_some_systems.contains(name)));
    assert_eq!(etc, ["group", "ld.so.cache", "nsswitch.conf", "passwd"]);
    assert_eq!(dev, "fd full null random stderr stdin stdout urandom zero");
    assert_eq!(home, "");
    assert_eq!(proc, format!("{pid} self thread-self"));
    assert!(!variables.contains("LISTEN_") && !variables.contains("SHIPPY_"), "{variables}");
}

#[test]
fn every_run_has_namespaces_of_its_own() {
    let helper = Helper::start();
    let _run = helper.script(&["wait"]).begin();
    let script = super::ending::started(&helper);
    for kind in ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"] {
        let of = |pid: &str| std::fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
        assert_ne!(of(&script.to_string()), of("self"));
    }
}

#[test]
fn a_run_has_no_privilege_and_none_of_the_helpers_descriptors() {
    let status = |field| format!("find /proc/self/status {field}:");
    Expected::of([
        (status("Uid"), "1000 1000 1000 1000"),
        (status("CapPrm"), "0000000000000000"),
        (status("CapBnd"), "0000000000000000"),
        (status("NoNewPrivs"), "1"),
        (status("Umask"), "0022"),
        (status("SigBlk"), "0000000000000000"),
        // The fourth is the listing's own.
        ("list /proc/self/fd".into(), "0 1 2 3"),
    ])
    .of_a_script();
}

#[test]
fn a_run_can_write_nothing_but_its_outputs_and_tmp() {
    let refused = Expected::all(
        &errno(libc::EROFS),
        [
            "write /shippy-run/source/input x",
            "write /shippy-run/source/below/new x",
            "remove /shippy-run/source/below/input",
            "write /shippy-run/registry/new x",
            "write /shippy-run/git/new x",
            "write /shippy-run/target/new x",
            "write /shippy-run/toolchain/new x",
            "write /shippy-run/home/new x",
            "write /shippy-run/observe.so x",
            "remove /shippy-run/observe.so",
            "write /etc/passwd x",
            "mkdir /usr/shippy-test",
            "mkdir /new",
            "write /proc/self/oom_score_adj 0",
        ],
    );
    let helper = Helper::start();
    let run = helper
        .script(&refused.acts())
        .input("source/input", "kept")
        .input("source/below/input", "");
    refused.of_run(&run);
    let in_package = Expected::of(
        [
            ("write /shippy-run/source/new x", "ok".to_owned()),
            ("remove /shippy-run/source/input", errno(libc::EBUSY)),
            ("rename /shippy-run/source/new /shippy-run/source/input", errno(libc::EBUSY)),
        ]
        .map(|(act, outcome)| (act.to_owned(), outcome)),
    );
    let scratching = helper.script(&in_package.acts()).input("source/input", "kept");
    in_package.of_run(&scratching);
    assert!(!scratching.stage.join("source/new").exists());
    assert_eq!(std::fs::read(run.stage.join("source/input")).unwrap(), b"kept");

    let allowed = ["write /tmp/a x", "write /dev/null x", &format!("write {OUT}/a x")];
    Expected::all("ok", allowed).of_a_script();
}

#[test]
fn inputs_in_a_compilers_output_folder_cannot_be_changed_or_replaced() {
    let expected = Expected::of([
        (format!("write {OUT}/libown.rlib forged"), "ok".to_owned()),
        (format!("write {OUT}/libdep.rlib forged"), errno(libc::EROFS)),
        (format!("remove {OUT}/libdep.rlib"), errno(libc::EBUSY)),
        (format!("rename {OUT}/libown.rlib {OUT}/libdep.rlib"), errno(libc::EBUSY)),
        (format!("rename {OUT}/libdep.rlib {OUT}/aside"), errno(libc::EBUSY)),
        (format!("link {OUT}/libdep.rlib {OUT}/own.so"), errno(libc::EXDEV)),
        (format!("write {OUT}/folder/new x"), errno(libc::EROFS)),
        (format!("remove {OUT}/alias"), errno(libc::EBUSY)),
        (format!("read {OUT}/alias"), "honest".into()),
        (format!("read {OUT}/folder/file"), "inner".into()),
    ]);
    let helper = Helper::start();
    let run = helper.compiler(&expected.acts()).input("target/out/libdep.rlib", "honest");
    expected.of_run(
        &run.input("target/out/folder/file", "inner").link("target/out/alias", "libdep.rlib"),
    );
}

#[test]
fn an_input_where_an_output_goes_is_refused() {
    let helper = Helper::start();
    let run = helper.compiler(&["pid"]).input("target/out/libown.rlib", "forged");
    assert_eq!(run.fails(), r#""libown.rlib" is an input where an output goes"#);
}

#[test]
fn a_staged_link_is_never_followed_while_mounting() {
    let helper = Helper::start();
    crate::harness::sandbox::write(&helper.state, "store/blob", b"secret", 0o644);
    let to_store = "../../../../store";

    let expected = Expected::all(
        &errno(libc::ENOENT),
        [format!("read {OUT}/file"), format!("list {OUT}/folder")],
    );
    let run = helper.compiler(&expected.acts()).link("target/out/folder", to_store);
    let run = run.link("target/out/file", format!("{to_store}/blob"));
    assert!(run.stage.join("target/out/file").exists());
    expected.of_run(&run);

    let run = helper.script(&["pid"]);
    std::fs::rename(run.stage.join("target/out"), run.stage.join("target/elsewhere")).unwrap();
    let reason = run.link("target/out", "elsewhere").fails();
    assert_eq!(reason, "a link or a file is in the way of the output folder");
}

#[test]
fn mounting_namespaces_tracing_bpf_and_io_uring_do_not_exist_for_a_run() {
    // With these arguments the kernel itself would answer each with something other than ENOSYS.
    let calls: [c_long; 20] = [
        libc::SYS_mount,
        libc::SYS_umount2,
        libc::SYS_fsopen,
        libc::SYS_open_tree,
        libc::SYS_move_mount,
        libc::SYS_mount_setattr,
        libc::SYS_pivot_root,
        libc::SYS_chroot,
        libc::SYS_unshare,
        libc::SYS_setns,
        libc::SYS_clone3,
        libc::SYS_ptrace,
        libc::SYS_process_vm_readv,
        libc::SYS_process_vm_writev,
        libc::SYS_pidfd_getfd,
        libc::SYS_bpf,
        libc::SYS_io_uring_setup,
        libc::SYS_keyctl,
        libc::SYS_userfaultfd,
        libc::SYS_memfd_create,
    ];
    // CLONE_THREAD alone is invalid, so no process would be made.
    let clones = [libc::CLONE_NEWUSER, libc::CLONE_NEWNS, libc::CLONE_NEWNET, libc::CLONE_NEWPID]
        .map(|flag| format!("call {} {}", libc::SYS_clone, flag | libc::CLONE_THREAD));
    let x32_getpid = format!("call {}", 0x4000_0000 | libc::SYS_getpid);
    let acts = calls.iter().map(|call| format!("call {call} -1")).chain(clones).chain([x32_getpid]);
    Expected::all(&errno(libc::ENOSYS), acts).of_a_script();
}

fn socket(family: c_int) -> String {
    format!("call {} {family} {}", libc::SYS_socket, libc::SOCK_DGRAM)
}

#[test]
fn a_run_can_open_unix_sockets_and_no_others() {
    let pair = |family| format!("call {} {family} {} 0 @", libc::SYS_socketpair, libc::SOCK_STREAM);
    Expected::of([
        (socket(libc::AF_UNIX), "ok".to_owned()),
        (pair(libc::AF_UNIX), "ok".into()),
        (socket(libc::AF_INET), errno(libc::EACCES)),
        (socket(libc::AF_INET6), errno(libc::EACCES)),
        (socket(libc::AF_NETLINK), errno(libc::EACCES)),
        (pair(libc::AF_INET), errno(libc::ENOSYS)),
    ])
    .of_a_script();
}

#[test]
fn a_run_that_tried_the_network_fails_though_it_succeeded() {
    assert_eq!(Helper::start().script(&[socket(libc::AF_INET)]).fails(), "it used the network");
}

#[test]
fn a_run_goes_on_after_a_refused_call_and_its_record_says_so() {
    let made = Helper::start().script(&[format!("call {} -1", libc::SYS_bpf)]).finishes();
    assert_eq!(made.record.result.stderr.0.trim(), errno(libc::ENOSYS));
    assert!(made.record.readings.0.contains_key(&shippy_unit::Read::Refused(libc::SYS_bpf as u32)));
}

#[test]
fn a_run_cannot_look_into_its_observer() {
    // The threads that watch the run, observe it and start it. The last shares its Landlock domain.
    let files = ["mem", "environ", "cmdline", "fd/3"];
    let open = |thread, file| format!("call {} -1 /proc/{thread}/{file} 0", libc::SYS_openat);
    let opens = (1..=3).flat_map(|thread| files.map(|file| open(thread, file)));
    let acts: Vec<_> = opens.chain(["fail".into()]).collect();
    let printed = Helper::start().script(&acts).complains();
    // Which of the two depends on whether the kernel has looked the name up before.
    let hidden = [errno(libc::ENOENT), errno(libc::EPERM)];
    assert!(printed.len() == 12 && printed.iter().all(|it| hidden.contains(it)), "{printed:?}");
}

#[test]
fn a_run_cannot_limit_its_observer_or_hide_from_it() {
    let lower_descriptors = format!("call {} 1 {} @", libc::SYS_prlimit64, libc::RLIMIT_NOFILE);
    let become_undumpable = format!("call {} {} 0", libc::SYS_prctl, libc::PR_SET_DUMPABLE);
    Expected::all(&errno(libc::ENOSYS), [lower_descriptors, become_undumpable]).of_a_script();
}

#[test]
fn the_observer_handles_no_signal_and_outlives_all_that_a_run_sends() {
    let helper = Helper::start();
    let kill = |thread, signal| format!("call {} 1 {thread} {signal}", libc::SYS_tgkill);
    let acts: Vec<_> =
        (1..=3).flat_map(|thread| (1..=64).map(move |signal| kill(thread, signal))).collect();
    // Otherwise a signal, or the test above, would be aimed at a thread that does not exist.
    let printed = helper.script(&acts).finishes().record.result.stderr.0;
    assert!(printed.lines().all(|line| line != errno(libc::ESRCH)), "{printed}");

    let _run = helper.script(&["wait"]).begin();
    super::ending::started(&helper);
    let first = helper.processes(Depth::FirstProcess)[0];
    let status = std::fs::read_to_string(format!("/proc/{first}/status")).unwrap();
    for line in ["SigCgt:\t0000000000000000", "CapPrm:\t0000000000000000"] {
        assert!(status.contains(line), "{line} in {status}");
    }
}

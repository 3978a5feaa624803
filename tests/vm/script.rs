//! A build script that behaves on a client. On the box, it does what the file `act` says.

use std::process::{Command, Stdio};
use std::{env, fs, thread, time::Duration};

fn start(commands: &str) -> std::io::Result<std::process::Child> {
    Command::new("sh").args(["-c", commands]).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
}

fn main() {
    let (act, out) = (fs::read_to_string("act").unwrap(), env::var("OUT_DIR").unwrap());
    // Each carries on after a refusal, as a script with a fallback would.
    match act.trim() {
        _ if !out.starts_with("/shippy-run") => {}
        "forks" => {
            // The shell exits as soon as one of its own forks fails, perhaps before the processes have been counted.
            drop(start("f() { f | f & sleep 1000; }; f").unwrap().wait());
            thread::sleep(Duration::from_secs(5));
        }
        "eats" => drop(start("tail /dev/zero").unwrap().wait()),
        "fills" => drop(start(&format!("cat /dev/zero >{out}/file; rm {out}/file")).unwrap().wait()),
        "lingers" => drop(start("setsid sleep 1000 &").unwrap().wait()),
        "waits" => thread::sleep(Duration::from_secs(45)),
        _ => {}
    }
}

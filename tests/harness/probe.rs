//! A build script that does as it is told. The tests compile it; it is not one of their modules.
//!
//! Each line of `CARGO_PKG_DESCRIPTION` is one act. Each act prints one line on standard error:
//! what it found, `ok`, or `errno N`.

use std::ffi::{CString, c_long};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
}

fn main() {
    let told = env::args().nth(1).unwrap_or_else(|| env::var("CARGO_PKG_DESCRIPTION").unwrap());
    for line in told.lines() {
        match act(&line.split(' ').collect::<Vec<_>>()) {
            Ok(found) => eprintln!("{found}"),
            Err(error) => eprintln!("errno {}", error.raw_os_error().unwrap()),
        }
    }
}

fn act(words: &[&str]) -> io::Result<String> {
    let number = |text: &str| text.parse::<usize>().unwrap();
    match *words {
        ["read", path] => return Ok(fs::read_to_string(path)?.trim().into()),
        ["mode", path] => return Ok(format!("{:o}", fs::metadata(path)?.mode() & 0o7777)),
        ["list", path] => {
            let names = fs::read_dir(path)?.map(|entry| entry.unwrap().file_name());
            let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
            names.sort();
            return Ok(names.join(" "));
        }
        // The rest of the first line that starts with these words.
        ["find", path, ref start @ ..] => {
            let text = fs::read_to_string(path)?;
            let rest = text.lines().find_map(|line| line.strip_prefix(&start.join(" "))).unwrap();
            return Ok(rest.split_whitespace().collect::<Vec<_>>().join(" "));
        }
        ["pid"] => return Ok(std::process::id().to_string()),
        ["variables"] => return Ok(env::vars().map(|it| it.0).collect::<Vec<_>>().join(" ")),
        ["write", path, text] => fs::write(path, text)?,
        ["remove", path] => fs::remove_file(path)?,
        ["rename", old, new] => fs::rename(old, new)?,
        ["link", old, new] => fs::hard_link(old, new)?,
        ["symlink", text, path] => std::os::unix::fs::symlink(text, path)?,
        ["mkdir", path] => fs::create_dir(path)?,
        ["call", ref arguments @ ..] => call(arguments)?,
        ["fill", path, mebibytes] => {
            let mut file = fs::File::create(path)?;
            (0..number(mebibytes)).try_for_each(|_| file.write_all(&vec![1; 1 << 20]))?;
        }
        ["hole", path, mebibytes] => {
            fs::File::create(path)?.write_all_at(b"x", (number(mebibytes) as u64) << 20)?;
        }
        ["touch-memory", mebibytes] => {
            std::hint::black_box(vec![1_u8; number(mebibytes) << 20]).leak();
        }
        ["reserve-memory", mebibytes] => {
            let reserved = Vec::<u8>::new().try_reserve(number(mebibytes) << 20);
            return Ok(if reserved.is_ok() { "ok" } else { "refused" }.into());
        }
        ["threads", count] => {
            for _ in 0..number(count) {
                thread::Builder::new().stack_size(64 << 10).spawn(wait)?;
            }
        }
        ["descriptors", count] => {
            for _ in 0..number(count) {
                std::mem::forget(fs::File::open("/dev/null")?);
            }
        }
        // Has a child do an act, and waits for it whatever becomes of it.
        ["child", ref act @ ..] => drop(child(act).status()?),
        // Leaves a child to do an act and then stay.
        ["leave", ref act @ ..] => {
            let act = act.join(" ") + "\nwait";
            child(&[&act]).spawn()?;
        }
        ["spin"] => loop {
            std::hint::spin_loop();
        },
        ["wait"] => wait(),
        ["fail"] => std::process::exit(1),
        _ => panic!("no such act: {words:?}"),
    }
    Ok("ok".into())
}

fn wait() {
    thread::sleep(Duration::from_secs(600));
}

fn child(act: &[&str]) -> Command {
    let mut child = Command::new(env::args().next().unwrap());
    child.arg(act.join(" ")).stdout(Stdio::null()).stderr(Stdio::null());
    child
}

/// A raw system call. An argument that is no number is passed as a C string, and `@` as zeroes.
fn call(words: &[&str]) -> io::Result<()> {
    let mut all = [0; 7];
    for (value, word) in all.iter_mut().zip(words) {
        *value = word.parse().unwrap_or_else(|_| match *word {
            "@" => vec![0_u64; 64].leak().as_ptr() as c_long,
            text => CString::new(text).unwrap().into_raw() as c_long,
        });
    }
    // SAFETY: the tests pass only buffers made above, which are never freed.
    match unsafe { syscall(all[0], all[1], all[2], all[3], all[4], all[5], all[6]) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

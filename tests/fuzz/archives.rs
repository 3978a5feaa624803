//! Comparing a stranger's archive ends soon, with a short line of plain text.

#![no_main]

use std::fs::File;
use std::os::unix::fs::FileExt;

#[path = "../../daemons/store/src/verify/archives.rs"]
mod archives;

fn file_of(bytes: &[u8]) -> File {
    let file =
        File::from(rustix::fs::memfd_create(c"archive", rustix::fs::MemfdFlags::empty()).unwrap());
    file.write_all_at(bytes, 0).unwrap();
    file
}

libfuzzer_sys::fuzz_target!(|claimed: &[u8]| {
    let mut public = claimed.to_vec();
    if let Some(byte) = public.get_mut(claimed.len() * 7 / 8) {
        *byte ^= 1;
    }
    if let Ok(found) = archives::differences(&file_of(claimed), &file_of(&public)) {
        let line = found.to_string();
        assert!(line.len() < 2000 && !line.contains(char::is_control));
    }
});

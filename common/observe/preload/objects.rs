//! Finds the loaded ELF object, the program or a library, that an address belongs to.

use core::ffi::{c_char, c_int, c_void};
use core::slice;

use crate::program;

const PT_LOAD: u32 = 1;
const PF_X: u32 = 1;
const PF_R: u32 = 4;

#[repr(C)]
#[derive(Clone, Copy)]
struct Object {
    base: usize,
    name: *const c_char,
    segments: *const Segment,
    segment_count: u16,
}

#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    physical_address: usize,
    file_size: usize,
    memory_size: usize,
    alignment: usize,
}

struct Search {
    address: usize,
    found: Option<Object>,
}

unsafe extern "C" {
    fn dl_iterate_phdr(
        each: extern "C" fn(&Object, usize, &mut Search) -> c_int,
        data: *mut c_void,
    ) -> c_int;
    fn memmem(bytes: usize, length: usize, text: *const u8, text_length: usize) -> usize;
}

impl Object {
    fn at(address: usize) -> Option<Self> {
        extern "C" fn each(object: &Object, _: usize, search: &mut Search) -> c_int {
            let offset = search.address.wrapping_sub(object.base);
            let holds = object.loaded().any(|it| offset.wrapping_sub(it.address) < it.memory_size);
            search.found = holds.then_some(*object);
            holds.into()
        }
        let mut search = Search { address, found: None };
        // SAFETY: `each` is handed `search`, during this call only.
        unsafe { dl_iterate_phdr(each, (&raw mut search).cast()) };
        search.found
    }

    fn loaded(&self) -> impl Iterator<Item = &Segment> {
        // SAFETY: the loader gives that many segments.
        let segments = unsafe { slice::from_raw_parts(self.segments, self.segment_count.into()) };
        segments.iter().filter(|it| it.kind == PT_LOAD)
    }
}

/// The path of the program or library whose code is at this address.
pub fn object_at(address: usize) -> *const c_char {
    let name = Object::at(address).map(|it| it.name);
    // SAFETY: the name is a C string, and empty for the program itself.
    name.filter(|name| unsafe { **name } != 0).unwrap_or_else(program)
}

/// Whether the program or library at this address has the text among its constants.
pub fn has_text(address: usize, text: &[u8]) -> bool {
    let Some(object) = Object::at(address) else { return false };
    // SAFETY: the segment is mapped, and can be read.
    let is_in = |it: &Segment| unsafe {
        memmem(object.base + it.address, it.file_size, text.as_ptr(), text.len()) != 0
    };
    // Executable segments are searched last: they are far larger, and only older linkers put constants there.
    [PF_R, PF_R | PF_X]
        .iter()
        .any(|flags| object.loaded().filter(|it| it.flags == *flags).any(is_in))
}

//! Adds path-remapping options to C compilers' arguments, so that their objects are the same at any path. `CFLAGS`
//! would not do: build scripts would see it, and those that run the compiler directly would ignore it.

use core::ffi::{CStr, c_char, c_int, c_ulong};

use crate::{Strings, getauxval, objects, program, protocol, real, strings, value_of};

const AT_PHDR: c_ulong = 3;
/// `getDriverOptTable`, which clang exports since release 10, in each namespace that it has had.
const CLANG_OPTION_TABLE: [&CStr; 2] =
    [c"_ZN5clang6driver17getDriverOptTableEv", c"_ZN5clang17getDriverOptTableEv"];

unsafe extern "C" {
    safe fn calloc(count: usize, size: usize) -> *mut *const c_char;
    fn execve(path: *const c_char, arguments: Strings, environment: Strings) -> c_int;
    fn strdup(text: *const c_char) -> *mut c_char;
}

/// Whether this is `cc`, `x86_64-linux-gnu-g++-12`, `clang-16` or the like.
pub fn is_c_compiler(path: &CStr) -> bool {
    let name = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    let mut words = name.rsplit(|&byte| byte == b'-');
    let last = words.find(|word| !word.first().is_some_and(u8::is_ascii_digit));
    matches!(last, Some(b"cc" | b"c++" | b"gcc" | b"g++" | b"clang" | b"clang++"))
}

/// Whether this program is a gcc or clang that has the option. Another program with a compiler's name may
/// reject it. A wrapper needs no options, since the compiler that it starts gets them.
fn supports_option(option: &[u8]) -> bool {
    let has_text = |text: &[u8]| objects::has_text(getauxval(AT_PHDR) as usize, text);
    // clang is recognized by a symbol, because the binary with its options is too large to search on each start.
    CLANG_OPTION_TABLE.into_iter().any(real::is_defined)
        || has_text(option) && has_text(b"print-libgcc-file-name")
}

/// If this process is a C compiler with `-c` or `-S`, re-executes it with the prefix maps before its own
/// arguments. Otherwise it returns.
///
/// # Safety
/// Both lists are those that the process was started with.
pub unsafe fn restart_with_prefix_maps(arguments: Strings, environment: Strings) {
    // SAFETY: by this function's contract.
    let mut args = unsafe { strings(arguments) };
    let Some(name) = args.next().filter(|name| is_c_compiler(name)) else { return };
    let maps = value_of(protocol::C_ARGUMENTS);
    // SAFETY: a variable's value is a C string.
    if maps.is_null()
        || unsafe { *maps } == 0
        || !args.clone().any(|argument| argument == c"-c" || argument == c"-S")
    {
        return;
    }
    // SAFETY: `maps` is a C string, and its copy is ours to cut into lines.
    let maps = unsafe {
        let (copy, length) = (strdup(maps), CStr::from_ptr(maps).count_bytes());
        if copy.is_null() {
            return;
        }
        core::slice::from_raw_parts_mut(copy.cast::<u8>(), length)
    };
    maps.iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = 0);
    let maps = maps.split(|&byte| byte == 0);
    let first = maps.clone().next().unwrap_or_default();
    // The first map is already there after a restart. `-cc1` marks clang's frontend, which takes other options.
    if args
        .clone()
        .any(|argument| argument.to_bytes() == first || argument.to_bytes().starts_with(b"-cc1"))
        || !supports_option(b"fdebug-prefix-map=")
    {
        return;
    }
    // gcc has had `-fmacro-prefix-map` only since version 8.
    let has_macro_map = supports_option(b"fmacro-prefix-map=");
    let maps = maps.filter(|map| has_macro_map || !map.starts_with(b"-fmacro"));
    let all = [name.as_ptr()]
        .into_iter()
        .chain(maps.map(|map| map.as_ptr().cast()))
        .chain(args.map(CStr::as_ptr));
    let list = calloc(all.clone().count() + 1, size_of::<usize>());
    if !list.is_null() {
        // SAFETY: the list has room for every argument, and stays null-terminated.
        unsafe {
            all.enumerate().for_each(|(at, argument)| *list.add(at) = argument);
            execve(program(), list, environment);
        }
    }
}

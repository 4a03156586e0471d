//! Reads a kernel's instructions back, with the code object manager that hipRTC itself is built on.

use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::OnceLock;

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection};

use super::sys::{self, AMD_COMGR_STATUS_SUCCESS, Comgr, amd_comgr_disassembly_info_t};

struct Listing<'a> {
    machine_code: &'a [u8],
    opcodes: Vec<String>,
}

/// The opcode of each instruction, or none if the code cannot be read.
pub fn opcodes(code_object: &[u8], architecture: &str) -> Option<Vec<String>> {
    static FOUND: OnceLock<Option<Comgr>> = OnceLock::new();
    let comgr = FOUND
        .get_or_init(|| sys::files_of("amd_comgr", [3, 2]).find_map(|file| Comgr::load(&file).ok()))
        .as_ref()?;
    let isa = CString::new(format!("amdgcn-amd-amdhsa--{architecture}")).ok()?;
    let mut listing = Listing { machine_code: machine_code(code_object)?, opcodes: Vec::new() };
    let (mut info, mut at, end) =
        (amd_comgr_disassembly_info_t::default(), 0, listing.machine_code.len() as u64);
    // SAFETY: the callbacks get the listing, which nothing else touches meanwhile, and `info` is destroyed once.
    unsafe {
        if (comgr.amd_comgr_create_disassembly_info)(isa.as_ptr(), read, print, annotate, &mut info)
            != AMD_COMGR_STATUS_SUCCESS
        {
            return None;
        }
        let (next, mut size) = (comgr.amd_comgr_disassemble_instruction, 0);
        while at < end && next(info, at, (&raw mut listing).cast(), &mut size) == AMD_COMGR_STATUS_SUCCESS {
            at += size;
        }
        (comgr.amd_comgr_destroy_disassembly_info)(info);
    }
    (at >= end).then_some(listing.opcodes)
}

fn machine_code(code_object: &[u8]) -> Option<&[u8]> {
    ElfFile64::<LittleEndian>::parse(code_object).ok()?.section_by_name(".text")?.data().ok()
}

unsafe extern "C" fn read(from: u64, to: *mut c_char, size: u64, listing: *mut c_void) -> u64 {
    // SAFETY: `listing` is the one that `opcodes` gave, and `to` has room for `size` bytes.
    unsafe {
        let listing = &*listing.cast::<Listing<'_>>();
        let rest = listing.machine_code.get(from as usize..).unwrap_or_default();
        let count = rest.len().min(size as usize);
        std::ptr::copy_nonoverlapping(rest.as_ptr(), to.cast(), count);
        count as u64
    }
}

unsafe extern "C" fn print(instruction: *const c_char, listing: *mut c_void) {
    // SAFETY: `listing` is the one that `opcodes` gave, and the text ends in a zero byte.
    let (text, listing) =
        unsafe { (CStr::from_ptr(instruction).to_string_lossy(), &mut *listing.cast::<Listing<'_>>()) };
    // Two instructions may be issued as one.
    listing
        .opcodes
        .extend(text.split("::").filter_map(|half| half.split_whitespace().next()).map(String::from));
}

unsafe extern "C" fn annotate(_address: u64, _listing: *mut c_void) {}

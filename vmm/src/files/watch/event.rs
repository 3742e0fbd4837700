//! Decodes the events that are read from a fanotify group, as fanotify(7) lays them out.

use std::ffi::CStr;
use std::rc::Rc;

use libc::{
    FAN_EVENT_INFO_TYPE_DFID, FAN_EVENT_INFO_TYPE_DFID_NAME, FAN_EVENT_INFO_TYPE_FID,
    FAN_EVENT_INFO_TYPE_NEW_DFID_NAME, FAN_EVENT_INFO_TYPE_OLD_DFID_NAME,
};
use zerocopy::FromBytes;

use super::fid::{Fid, HANDLE_HEADER_LENGTH};

/// `struct fanotify_event_metadata`.
#[repr(C)]
#[derive(FromBytes)]
struct Metadata {
    event_len: u32,
    vers: u8,
    reserved: u8,
    metadata_len: u16,
    mask: u64,
    fd: i32,
    pid: u32,
}

/// The fixed part of `struct fanotify_event_info_fid`. A `struct file_handle` follows, and for some types a name.
#[repr(C)]
#[derive(FromBytes)]
struct InfoHeader {
    info_type: u8,
    pad: u8,
    len: u16,
    fsid: [u8; 8],
}

/// A name in one of the host's directories.
pub struct Entry {
    pub directory: Fid,
    pub name: Rc<CStr>,
}

/// Something that has happened to one file on the host. The kernel merges what one process does to it under one name.
#[derive(Default)]
pub struct HostEvent {
    /// The `FAN_*` bits.
    pub mask: u64,
    /// Whether this process caused it, on the guest's behalf.
    pub is_own: bool,
    pub file: Option<Fid>,
    /// The file's name, or its old one for `FAN_RENAME`. A directory has one only when it is created, moved or deleted.
    pub entry: Option<Entry>,
    /// The file's new name, for `FAN_RENAME`.
    pub new_entry: Option<Entry>,
}

impl HostEvent {
    /// Returns whether any of the `FAN_*` bits in `mask` is set.
    pub fn has(&self, mask: u64) -> bool {
        self.mask & mask != 0
    }

    /// Decodes the event at the start of `bytes`, and moves past it.
    pub(super) fn take(bytes: &mut &[u8], own_pid: u32) -> Option<Self> {
        let (metadata, _) = Metadata::read_from_prefix(bytes).ok()?;
        let mut records = bytes
            .split_off(..metadata.event_len as usize)?
            .get(size_of::<Metadata>().max(metadata.metadata_len.into())..)?;
        let mut event = Self {
            mask: metadata.mask,
            is_own: metadata.pid == own_pid,
            ..Self::default()
        };
        while let Ok((header, _)) = InfoHeader::read_from_prefix(records) {
            let body = records
                .split_off(..header.len.into())?
                .get(size_of::<InfoHeader>()..)?;
            let (handle_bytes, _) = u32::read_from_prefix(body).ok()?;
            let (handle, name) =
                body.split_at_checked(HANDLE_HEADER_LENGTH + handle_bytes as usize)?;
            event.add_record(header.info_type, Fid::new(header.fsid, handle), name);
        }
        Some(event)
    }

    fn add_record(&mut self, info_type: u8, fid: Fid, name: &[u8]) {
        let name = CStr::from_bytes_until_nul(name).unwrap_or_default();
        let entry = || {
            Some(Entry {
                directory: fid,
                name: name.into(),
            })
        };
        match info_type {
            FAN_EVENT_INFO_TYPE_FID | FAN_EVENT_INFO_TYPE_DFID => self.file = Some(fid),
            FAN_EVENT_INFO_TYPE_DFID_NAME if name == c"." => self.file = Some(fid),
            FAN_EVENT_INFO_TYPE_DFID_NAME | FAN_EVENT_INFO_TYPE_OLD_DFID_NAME => {
                self.entry = entry()
            }
            FAN_EVENT_INFO_TYPE_NEW_DFID_NAME => self.new_entry = entry(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(500))]

        #[test]
        fn decoding_ends_on_any_bytes(bytes in vec(prop_oneof![3 => Just(0_u8), 1 => 0..64_u8], 0..200)) {
            let mut rest = &bytes[..];
            let count = std::iter::from_fn(|| HostEvent::take(&mut rest, 1)).take(1000).count();
            prop_assert!(count <= bytes.len() / size_of::<Metadata>());
        }
    }
}

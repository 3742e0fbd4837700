//! The data of one block request, which stays where the guest has it: the kernel copies straight between it and a file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use vm_memory::VolatileSlice;

/// Whether a read may wait for the host's disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Allowed,
    /// The read fails with `WouldBlock` unless the data is at hand.
    Forbidden,
}

/// Pieces of memory that count as one run of bytes. There must be at most `IOV_MAX` (1,024).
pub struct Buffers<'a>(pub Vec<VolatileSlice<'a>>);

impl<'a> From<&'a mut [u8]> for Buffers<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self(vec![bytes.into()])
    }
}

impl<'a> Buffers<'a> {
    pub fn len(&self) -> usize {
        self.0.iter().map(VolatileSlice::len).sum()
    }

    /// Returns the pieces that hold `range`, which is cut to the bytes that there are.
    pub fn part(&self, range: Range<usize>) -> Self {
        let mut end = 0;
        let clip = |piece: &VolatileSlice<'a>| {
            let start = end;
            end += piece.len();
            let (from, to) = (range.start.max(start), range.end.min(end));
            (from < to).then(|| piece.subslice(from - start, to - from).ok())?
        };
        Self(self.0.iter().filter_map(clip).collect())
    }

    pub fn fill_with_zeros(&self) {
        for piece in &self.0 {
            // SAFETY: the piece is valid for its length, and no reference points into it.
            unsafe { piece.ptr_guard_mut().as_ptr().write_bytes(0, piece.len()) };
        }
    }

    /// Fills the start of the buffers with as much of `bytes` as fits.
    pub fn copy_from(&self, mut bytes: &[u8]) {
        for piece in &self.0 {
            piece.copy_from(bytes);
            bytes = bytes.get(piece.len()..).unwrap_or_default();
        }
    }

    /// Fills the start of `bytes` from the buffers.
    pub fn copy_to(&self, mut bytes: &mut [u8]) {
        for piece in &self.0 {
            let count = piece.copy_to(bytes);
            bytes = &mut bytes[count..];
        }
    }

    /// Fills all of the buffers from `file`.
    pub fn read_from(&self, file: &File, offset: u64, wait: Wait) -> io::Result<()> {
        let read = |flags| {
            self.transfer(offset, |pieces, count, offset| {
                // SAFETY: the pieces are valid for writing, and no reference points into them.
                unsafe { libc::preadv2(file.as_raw_fd(), pieces, count, offset, flags) }
            })
        };
        if wait == Wait::Forbidden {
            match read(libc::RWF_NOWAIT) {
                // Some file systems cannot tell. The usual one is tmpfs, which never waits.
                Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {}
                outcome => return outcome,
            }
        }
        read(0)
    }

    /// Writes all of the buffers to `file`.
    pub fn write_to(&self, file: &File, offset: u64) -> io::Result<()> {
        self.transfer(offset, |pieces, count, offset| {
            // SAFETY: the pieces are valid for reading.
            unsafe { libc::pwritev(file.as_raw_fd(), pieces, count, offset) }
        })
    }

    /// Repeats a vectored system call until it has covered every byte.
    fn transfer(
        &self,
        offset: u64,
        call: impl Fn(*const libc::iovec, libc::c_int, libc::off_t) -> isize,
    ) -> io::Result<()> {
        let (mut done, length) = (0, self.len());
        while done < length {
            let as_iovec = |piece: &VolatileSlice| libc::iovec {
                iov_base: piece.ptr_guard_mut().as_ptr().cast(),
                iov_len: piece.len(),
            };
            let pieces: Vec<_> = self.part(done..length).0.iter().map(as_iovec).collect();
            let count = pieces.len().try_into().map_err(io::Error::other)?;
            let position = offset.saturating_add(done as u64).cast_signed();
            match usize::try_from(call(pieces.as_ptr(), count, position)) {
                Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => done += count,
                Err(_) => match io::Error::last_os_error() {
                    error if error.kind() == io::ErrorKind::Interrupted => {}
                    error => return Err(error),
                },
            }
        }
        Ok(())
    }
}

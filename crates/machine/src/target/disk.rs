//! A guest's disk, which is served to QEMU over the Network Block Device (NBD) protocol. Writes stay in memory, so the
//! image file never changes, and one block can be made to fail.

use anyhow::{Context, Result, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The size in bytes of a bad block, and of the blocks that are copied on write.
pub const BLOCK_SIZE: u64 = 4096;
const SECTOR_SIZE: u64 = 512;
const QCOW_MAGIC: &[u8; 4] = b"QFI\xfb";
// These are NBD's error numbers.
const EIO: u32 = 5;
const EINVAL: u32 = 22;

/// A raw disk image whose file is only read, with the blocks that the guest has written kept in memory.
#[derive(Clone)]
pub struct CopyOnWriteDiskImage {
    file: Arc<File>,
    size: u64,
    /// The content of each written block, by block number. Copies of the image share the blocks.
    written: BTreeMap<u64, Arc<Vec<u8>>>,
}

impl CopyOnWriteDiskImage {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot open the disk {}", path.display()))?;
        let size = file.metadata()?.len();
        let mut magic = [0; 4];
        file.read_exact_at(&mut magic, 0).with_context(|| format!("{} is no disk image", path.display()))?;
        ensure!(&magic != QCOW_MAGIC, "{} is not raw; convert it with: qemu-img convert -O raw", path.display());
        Ok(Self { file: file.into(), size: size.next_multiple_of(SECTOR_SIZE), written: BTreeMap::new() })
    }

    fn read_block(&self, number: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; BLOCK_SIZE as usize];
        match self.written.get(&number) {
            Some(written) => bytes.copy_from_slice(written),
            // The read is short only at the end of the file, where the rest of the block stays zero.
            None => drop(self.file.read_at(&mut bytes, number * BLOCK_SIZE)?),
        }
        Ok(bytes)
    }

    /// Writes `data` to the image at a byte offset, or fills it from there if `is_write` is false.
    fn transfer(&mut self, mut offset: u64, mut data: &mut [u8], is_write: bool) -> io::Result<()> {
        while !data.is_empty() {
            let (number, start) = (offset / BLOCK_SIZE, (offset % BLOCK_SIZE) as usize);
            let (part, rest) = data.split_at_mut(data.len().min(BLOCK_SIZE as usize - start));
            let mut block = self.read_block(number)?;
            if is_write {
                block[start..][..part.len()].copy_from_slice(part);
                self.written.insert(number, block.into());
            } else {
                part.copy_from_slice(&block[start..][..part.len()]);
            }
            (offset, data) = (offset + part.len() as u64, rest);
        }
        Ok(())
    }
}

/// The content of a guest's disk during one run, with its bad block and a record of the guest's accesses.
pub struct GuestDiskState {
    image: CopyOnWriteDiskImage,
    /// The numbers of the blocks that the guest has read or written.
    pub used_blocks: BTreeSet<u64>,
    /// The number of the bad block. Every transfer that includes it fails with an I/O error.
    pub bad_block: Option<u64>,
    /// The number of transfers that the bad block has failed.
    pub failures: u64,
    /// The first error in reading the image file. The guest saw it as an I/O error that no fault had caused.
    image_error: Option<io::Error>,
}

impl GuestDiskState {
    /// Carries out one read or write of the guest, and returns NBD's error number, which is 0 for success.
    fn transfer(&mut self, offset: u64, data: &mut [u8], is_write: bool) -> u32 {
        let Some(end) = offset.checked_add(data.len() as u64).filter(|&end| end <= self.image.size) else {
            return EINVAL;
        };
        let blocks = offset / BLOCK_SIZE..end.div_ceil(BLOCK_SIZE);
        self.used_blocks.extend(blocks.clone());
        if self.bad_block.is_some_and(|bad| blocks.contains(&bad)) {
            self.failures += 1;
            return EIO;
        }
        if let Err(error) = self.image.transfer(offset, data, is_write) {
            self.image_error.get_or_insert(error);
            return EIO;
        }
        0
    }
}

/// A handle on the thread that serves a guest's disk to QEMU over the Network Block Device protocol.
#[derive(Clone)]
pub struct NbdDiskServer(Arc<Mutex<GuestDiskState>>);

/// Reads a big-endian integer of `size` bytes.
fn read_big_endian(stream: &mut UnixStream, size: usize) -> io::Result<u64> {
    let mut bytes = [0; 8];
    stream.read_exact(&mut bytes[8 - size..]).map(|()| u64::from_be_bytes(bytes))
}

impl NbdDiskServer {
    /// Serves an image on a new thread, until QEMU closes the connection.
    pub fn serve(image: CopyOnWriteDiskImage, mut stream: UnixStream) -> Result<Self> {
        let disk = Self(Arc::new(Mutex::new(GuestDiskState {
            image,
            used_blocks: BTreeSet::new(),
            bad_block: None,
            failures: 0,
            image_error: None,
        })));
        let server = disk.clone();
        // The thread fails only when QEMU goes away, which the session notices by itself.
        std::thread::Builder::new()
            .spawn(move || server.handshake(&mut stream).and_then(|()| server.serve_requests(&mut stream)))?;
        Ok(disk)
    }

    pub fn state(&self) -> MutexGuard<'_, GuestDiskState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails if the host could not read the image file, since the run's outcome is then not the fault's doing.
    pub fn ensure_image_was_readable(&self) -> Result<()> {
        match self.state().image_error.take() {
            Some(error) => Err(error).context("cannot read the disk's image"),
            None => Ok(()),
        }
    }

    /// Returns a copy of the disk's current content.
    pub(super) fn image(&self) -> CopyOnWriteDiskImage {
        self.state().image.clone()
    }

    /// Carries out NBD's "fixed newstyle" handshake, and declines every option but the request for an export by name.
    fn handshake(&self, stream: &mut UnixStream) -> io::Result<()> {
        const EXPORT_NAME: u32 = 1;
        const REPLY: u64 = 0x3_e889_0455_65a9;
        const UNSUPPORTED: u32 = 1 << 31 | 1;
        stream.write_all(b"NBDMAGICIHAVEOPT\0\x01")?;
        let _client_flags = read_big_endian(stream, 4)?;
        loop {
            let _magic = read_big_endian(stream, 8)?;
            let option = read_big_endian(stream, 4)? as u32;
            let length = read_big_endian(stream, 4)?;
            io::copy(&mut stream.take(length), &mut io::sink())?;
            if option == EXPORT_NAME {
                // The reply has the size, transmission flags with only NBD_FLAG_HAS_FLAGS set, and padding.
                return stream.write_all(&[&self.state().image.size.to_be_bytes()[..], &[0, 1], &[0; 124]].concat());
            }
            stream.write_all(
                &[&REPLY.to_be_bytes()[..], &[option, UNSUPPORTED, 0].map(u32::to_be_bytes).concat()].concat(),
            )?;
        }
    }

    fn serve_requests(&self, stream: &mut UnixStream) -> io::Result<()> {
        const READ: u64 = 0;
        const WRITE: u64 = 1;
        const REPLY: u32 = 0x6744_6698;
        loop {
            let _magic_and_flags = read_big_endian(stream, 6)?;
            let kind = read_big_endian(stream, 2)?;
            let cookie = read_big_endian(stream, 8)?;
            let offset = read_big_endian(stream, 8)?;
            let mut data = vec![0; read_big_endian(stream, 4)? as usize];
            match kind {
                READ => {}
                WRITE => stream.read_exact(&mut data)?,
                // No optional command was offered, so this is the request to disconnect.
                _ => return Ok(()),
            }
            let error = self.state().transfer(offset, &mut data, kind == WRITE);
            let content = if kind == READ && error == 0 { &data[..] } else { &[] };
            stream.write_all(
                &[&[REPLY, error].map(u32::to_be_bytes).concat()[..], &cookie.to_be_bytes(), content].concat(),
            )?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..Default::default() })]

        #[test]
        fn an_image_reads_as_a_plain_array_would_and_its_file_never_changes(writes in prop::collection::vec((0usize..9000, 0usize..6000, any::<u8>()), 0..6)) {
            let file = tempfile::NamedTempFile::new().unwrap();
            let first = Vec::from_iter((0..15_360u32).map(|index| (index % 251) as u8));
            std::fs::write(&file, &first).unwrap();
            let mut image = CopyOnWriteDiskImage::open(file.path()).unwrap();
            let mut model = first.clone();
            for (offset, length, byte) in writes {
                model[offset..][..length].fill(byte);
                image.transfer(offset as u64, &mut vec![byte; length], true).unwrap();
            }
            let mut read = vec![0; model.len() - 7];
            image.transfer(7, &mut read, false).unwrap();
            prop_assert!(read == model[7..] && std::fs::read(&file).unwrap() == first);
        }
    }
}

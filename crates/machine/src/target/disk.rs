//! A guest's disk, served to QEMU by the NBD protocol. What is written stays in memory, and one block can be bad.

use anyhow::{Context, Result, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub const BLOCK_SIZE: u64 = 4096;
const EIO: u32 = 5;
const EINVAL: u32 = 22;

/// A file, and the blocks that have been written since.
#[derive(Clone)]
pub struct CopyOnWriteDiskImage {
    file: Arc<File>,
    size: u64,
    written: BTreeMap<u64, Arc<Vec<u8>>>,
}

impl CopyOnWriteDiskImage {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot open the disk {}", path.display()))?;
        let (size, mut start) = (file.metadata()?.len(), [0; 4]);
        file.read_exact_at(&mut start, 0).with_context(|| format!("{} is no disk image", path.display()))?;
        ensure!(&start != b"QFI\xfb", "{} is not raw; convert it with: qemu-img convert -O raw", path.display());
        Ok(Self { file: file.into(), size: size.next_multiple_of(512), written: BTreeMap::new() })
    }

    fn read_block(&self, number: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; BLOCK_SIZE as usize];
        match self.written.get(&number) {
            Some(own) => bytes.copy_from_slice(own),
            None => drop(self.file.read_at(&mut bytes, number * BLOCK_SIZE)?),
        }
        Ok(bytes)
    }

    /// Reads into `data`, or writes it.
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

pub struct GuestDiskState {
    image: CopyOnWriteDiskImage,
    /// The blocks that have been read or written.
    pub used_blocks: BTreeSet<u64>,
    /// Each transfer that takes it in fails.
    pub bad_block: Option<u64>,
    pub failures: u64,
}

impl GuestDiskState {
    /// Gives the error's number, or 0.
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
        self.image.transfer(offset, data, is_write).map_or(EIO, |()| 0)
    }
}

#[derive(Clone)]
pub struct NbdDiskServer(Arc<Mutex<GuestDiskState>>);

/// A big-endian one of so many bytes.
fn read_big_endian(stream: &mut UnixStream, size: usize) -> io::Result<u64> {
    let mut bytes = [0; 8];
    stream.read_exact(&mut bytes[8 - size..]).map(|()| u64::from_be_bytes(bytes))
}

impl NbdDiskServer {
    /// On a thread of its own, until QEMU ends.
    pub fn serve(image: CopyOnWriteDiskImage, mut stream: UnixStream) -> Result<Self> {
        let disk = Self(Arc::new(Mutex::new(GuestDiskState {
            image,
            used_blocks: BTreeSet::new(),
            bad_block: None,
            failures: 0,
        })));
        let own = disk.clone();
        std::thread::Builder::new()
            .spawn(move || own.handshake(&mut stream).and_then(|()| own.serve_requests(&mut stream)))?;
        Ok(disk)
    }

    pub fn state(&self) -> MutexGuard<'_, GuestDiskState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn image(&self) -> CopyOnWriteDiskImage {
        self.state().image.clone()
    }

    /// The "fixed newstyle" handshake, in which every option is declined but the one that asks for the export by name.
    fn handshake(&self, stream: &mut UnixStream) -> io::Result<()> {
        const EXPORT_NAME: u32 = 1;
        const REPLY: u64 = 0x3_e889_0455_65a9;
        const UNSUPPORTED: u32 = 1 << 31 | 1;
        stream.write_all(b"NBDMAGICIHAVEOPT\0\x01")?;
        read_big_endian(stream, 4)?;
        loop {
            let (_magic, option, length) =
                (read_big_endian(stream, 8)?, read_big_endian(stream, 4)? as u32, read_big_endian(stream, 4)?);
            io::copy(&mut stream.take(length), &mut io::sink())?;
            if option == EXPORT_NAME {
                // The flags only say that there are flags.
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
            let (_magic_and_flags, kind) = (read_big_endian(stream, 6)?, read_big_endian(stream, 2)?);
            let (cookie, offset, mut data) = (
                read_big_endian(stream, 8)?,
                read_big_endian(stream, 8)?,
                vec![0; read_big_endian(stream, 4)? as usize],
            );
            match kind {
                READ => {}
                WRITE => stream.read_exact(&mut data)?,
                // Nothing else has been offered, so this is its farewell.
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
            let (file, first) = (tempfile::NamedTempFile::new().unwrap(), Vec::from_iter((0..15_360u32).map(|it| (it % 251) as u8)));
            std::fs::write(&file, &first).unwrap();
            let (mut image, mut model) = (CopyOnWriteDiskImage::open(file.path()).unwrap(), first.clone());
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

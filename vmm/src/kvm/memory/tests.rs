//! Tests of the guest's memory, which need no VM.

use std::io::Seek;

use super::*;

const SIZES: Sizes = Sizes {
    memory_mib: 4096,
    growth_mib: 1024,
    granted_mib: 128,
};
const LOW: GuestAddress = GuestAddress(0x1234);
const ABOVE_THE_GAP: GuestAddress = GuestAddress((1 << 32) + 0x5f_fff8);

fn save(ram: &Ram) -> (File, Chunks) {
    let file = tempfile::tempfile().unwrap();
    let chunks = ram
        .save(&File::open("/proc/self/pagemap").unwrap(), &file)
        .unwrap();
    (file, chunks)
}

fn restore((file, chunks): &(File, Chunks)) -> Ram {
    Ram::from_snapshot(SIZES, file, chunks.clone()).unwrap()
}

fn words(ram: &Ram) -> [u64; 2] {
    [LOW, ABOVE_THE_GAP].map(|address| ram.memory.read_obj(address).unwrap())
}

fn snapshot() -> (File, Chunks) {
    let ram = Ram::new(SIZES).unwrap();
    ram.memory.write_obj(1_u64, LOW).unwrap();
    ram.memory.write_obj(2_u64, ABOVE_THE_GAP).unwrap();
    save(&ram)
}

#[test]
fn a_clones_writes_reach_neither_the_snapshot_nor_another_clone() {
    let snapshot = snapshot();
    assert_eq!(snapshot.1.len(), 2);
    let (first, second) = (restore(&snapshot), restore(&snapshot));
    first.memory.write_obj(3_u64, LOW).unwrap();
    assert_eq!(
        [words(&first), words(&second), words(&restore(&snapshot))],
        [[3, 2], [1, 2], [1, 2]]
    );
}

#[test]
fn a_clones_snapshot_has_the_pages_that_it_never_touched() {
    let clone = restore(&snapshot());
    clone.memory.write_obj(3_u64, LOW).unwrap();
    assert_eq!(words(&restore(&save(&clone))), [3, 2]);
}

#[test]
fn only_a_page_that_a_clone_has_written_is_private() {
    let clone = restore(&snapshot());
    words(&clone);
    clone.memory.write_obj(3_u64, LOW).unwrap();
    let mut pages = clone
        .pages_from_snapshot(&File::open("/proc/self/pagemap").unwrap())
        .unwrap();
    assert!(pages.contains(&(ABOVE_THE_GAP.0 & !0xfff, PageState::Shared)));
    pages.retain(|(_, page)| *page == PageState::Private);
    assert!(pages == [(0x1000, PageState::Private)]);
}

#[test]
fn pages_come_back_from_a_suspension_even_where_zeros_cover_the_snapshots() {
    let (clone, mut file) = (restore(&snapshot()), tempfile::tempfile().unwrap());
    let anonymous = GuestAddress(64 << 20);
    clone.memory.write_obj(0_u64, LOW).unwrap();
    clone.memory.write_obj(5_u64, anonymous).unwrap();
    let seen = || {
        (
            words(&clone),
            clone.memory.read_obj::<u64>(anonymous).unwrap(),
        )
    };
    clone
        .write_private_pages(&File::open("/proc/self/pagemap").unwrap(), &file)
        .unwrap();
    assert!(file.metadata().unwrap().len() < 3 * PAGE_SIZE as u64);
    clone.discard().unwrap();
    assert_eq!(seen(), ([1, 2], 0));
    file.rewind().unwrap();
    clone.read_pages(&file).unwrap();
    assert_eq!(seen(), ([0, 2], 5));
}

#[test]
fn each_region_is_aligned_for_huge_pages() {
    for memory_mib in [258, 4096] {
        for region in Ram::new(Sizes {
            memory_mib,
            ..SIZES
        })
        .unwrap()
        .memory
        .iter()
        {
            assert_eq!(region.as_ptr().addr() % CHUNK_SIZE, 0);
            assert_eq!(region.start_addr().0 % CHUNK_SIZE as u64, 0);
        }
    }
}

#[test]
fn a_snapshot_has_the_memory_that_the_guest_has_added() {
    let ram = Ram::new(SIZES).unwrap();
    let last_word = GuestAddress(ram.growth_address + (128 << 20) - 8);
    ram.memory.write_obj(7_u64, last_word).unwrap();
    assert_eq!(
        restore(&save(&ram))
            .memory
            .read_obj::<u64>(last_word)
            .unwrap(),
        7
    );
}

#[test]
fn a_snapshot_that_is_cut_short_is_refused() {
    let (file, chunks) = snapshot();
    file.set_len(SNAPSHOT_OFFSET + 4096).unwrap();
    assert!(Ram::from_snapshot(SIZES, &file, chunks).is_err());
}

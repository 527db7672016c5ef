//! Groups values by small dense keys with a counting sort, into two flat arrays.

/// The values of each of the groups `0..n`, in the order in which they were given.
pub(super) struct DenseGroups<T> {
    /// The start of each group in `values`, followed by the end of the last.
    starts: Vec<u32>,
    values: Vec<T>,
}

impl<T: Copy> DenseGroups<T> {
    pub fn new(group_count: usize, members: impl Iterator<Item = (u32, T)> + Clone) -> Self {
        // The counts are shifted by two, so that filling a group moves its start to the place where it belongs.
        let mut starts = vec![0; group_count + 2];
        for (group, _) in members.clone() {
            starts[group as usize + 2] += 1;
        }
        for index in 1..starts.len() {
            starts[index] += starts[index - 1];
        }
        let filler = members.clone().next();
        let mut values = filler.map_or(Vec::new(), |(_, value)| vec![value; starts[group_count + 1] as usize]);
        for (group, value) in members {
            let next = &mut starts[group as usize + 1];
            values[*next as usize] = value;
            *next += 1;
        }
        starts.pop();
        Self { starts, values }
    }

    pub fn group_count(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn get(&self, group: u32) -> &[T] {
        &self.values[self.starts[group as usize] as usize..self.starts[group as usize + 1] as usize]
    }
}

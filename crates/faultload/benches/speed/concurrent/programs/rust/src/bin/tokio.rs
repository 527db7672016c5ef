//! Has four tasks send hashes through a bounded channel, in tokio's multi-threaded runtime.

#[tokio::main]
async fn main() {
    let count: u64 = std::env::args().nth(1).and_then(|count| count.parse().ok()).expect("a count");
    let (sender, mut receiver) = tokio::sync::mpsc::channel(16);
    for task in 0..4 {
        let sender = sender.clone();
        tokio::spawn(async move {
            for message in 0..count {
                let hash = (0..20_000).fold(4 * message + task, |hash, n| hash.wrapping_mul(31) ^ (hash >> 7) ^ n);
                sender.send(hash).await.expect("the receiver stays");
            }
        });
    }
    drop(sender);
    let mut total = 0u64;
    while let Some(hash) = receiver.recv().await {
        total = total.wrapping_add(hash);
    }
    println!("{total}");
}

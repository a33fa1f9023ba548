//! Guests that come and go.

use std::time::Duration;

use hbp::{Captures, End, News};
use hbp_lab::{Guest, guest};

use super::Load;

async fn next_coming_or_going(news: &mut Captures<News>) -> News {
    loop {
        let next = tokio::time::timeout(Duration::from_secs(60), news.next());
        match next.await.unwrap() {
            Some(Ok(found @ (News::Gone { .. } | News::Gap { .. }))) => return found,
            Some(_) => {}
            None => panic!("hbp gave up: {:?}", news.ended()),
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs the lab"]
async fn one_guest_reboots_and_its_hits_resume_while_another_loses_none() {
    let mut load = Load::prepare(&guest(), 250);
    let steady = hbp::attach("guest").find_kernel(false).await.unwrap();
    let calls = steady.breakpoint(load.site).capture(|_| Ok(()));
    let mut calls = calls.await.unwrap();
    load.runs();

    let awaited = tokio::spawn(hbp::attach("other").reattach().into_future());
    let other = Guest::builder("other").without_kaslr().create();
    let hbp = awaited.await.unwrap().unwrap();
    let mut news = hbp.news();
    let opens = hbp.breakpoint("do_sys_openat2").capture_some(|hit| {
        let path = hit.read_c_string(hit.arg(1)).unwrap_or_default();
        path.starts_with("/boot-")
            .then(|| Ok((hit.process()?.name, path)))
            .transpose()
    });
    let mut opens = opens.await.unwrap();
    let mut sees_opens_of = |path: &str| {
        other.sh(&format!("opens {path} 10"));
        let seen = Vec::from_iter(std::iter::from_fn(|| opens.try_next()));
        assert_eq!(seen, vec![Ok(("opens".into(), path.into())); 10]);
    };
    sees_opens_of("/boot-1");

    other.reboot();
    let gone = next_coming_or_going(&mut news).await;
    assert!(
        matches!(
            gone,
            News::Gone {
                why: End::Rebooted,
                ..
            }
        ),
        "{gone:?}"
    );
    assert!(matches!(
        next_coming_or_going(&mut news).await,
        News::Gap { .. }
    ));
    sees_opens_of("/boot-2");
    hbp.detach().await.unwrap();

    let made = load.finish();
    let seen = std::iter::from_fn(|| calls.try_next()).map(Result::unwrap);
    assert_eq!(seen.count() as u64, made);
    steady.detach().await.unwrap();
}

//! The status page, in a real browser.

use std::time::Duration;

use ebbgate::demo::{Call, Protocol};
use ebbgate_tests::{Browser, Rig, TOKEN};
use http::Method;

const FOCUSED: &str = "document.activeElement.ariaLabel";
const MARKUP: &str = "<img src=x>";

/// Tabs to the button with this label, and presses it.
async fn activate(browser: &Browser, label: &str) {
    for _ in 0..20 {
        if browser.evaluate(FOCUSED).await == label {
            return browser.press(Browser::ENTER).await;
        }
        browser.press(Browser::TAB).await;
    }
    panic!("the keyboard cannot reach {label}");
}

#[tokio::test]
async fn an_operator_unlocks_drains_and_resumes_with_the_keyboard_alone() {
    let rig = Rig::start(Protocol::Dubbo, 2, "").await;
    let (gateway, browser) = (&rig.gateway, Browser::start().await);
    let call = rig.begin(Call::lasting(Duration::from_secs(600))).await;
    let provider = call.provider;
    let (busy, idle) = (rig.backend(provider), rig.backend(1 - provider));

    browser.open(&format!("http://{}/", gateway.address)).await;
    browser.await_text("#unlock", "admin token").await;
    browser.press(&format!("wrong{}", Browser::ENTER)).await;
    browser.await_text("#unlock", "does not accept").await;
    browser.press(&format!("{TOKEN}{}", Browser::ENTER)).await;
    browser.await_text("#pools", "2 of 2 in service").await;

    activate(&browser, &format!("Drain {busy}")).await;
    browser.press(&format!("5m{}", Browser::ENTER)).await;
    browser
        .await_text(".drain", "Waiting for 1 in flight")
        .await;
    browser.await_text(".drain", "asked by status page").await;
    browser.await_text(".drain li", "Dubbo call").await;
    let plotted = browser.evaluate("document.querySelector('.drain .area').getBBox().height");
    assert!(plotted.await.as_f64().unwrap() > 50.0);

    activate(&browser, &format!("Drain {idle}")).await;
    browser.press(Browser::ENTER).await;
    browser.await_text("dialog", "min_active").await;
    browser
        .evaluate("document.querySelector('dialog').close()")
        .await;

    let cut = gateway.request(
        Method::POST,
        &format!("/v1/backends/{busy}/drain?timeout=0s"),
    );
    cut.header("ebbgate-caller", MARKUP).send().await.unwrap();
    browser.await_text("#verdicts", MARKUP).await;
    browser.await_text(".drain", "1 cut").await;
    browser.await_text("#verdicts", "forced").await;

    let pid = gateway.post("/v1/upgrade").await.ok()["pid"].clone();
    browser.await_text("#masthead", &format!("pid {pid}")).await;
    activate(&browser, &format!("Resume {busy}")).await;
    browser.await_text("#pools", "2 of 2 in service").await;

    browser.await_text(".drain", "Resumed since").await;

    // A link carries the token, and does not leave it in the address bar.
    browser
        .evaluate("document.querySelector('#lock').click()")
        .await;
    browser.await_text("#unlock", "admin token").await;
    browser
        .open(&format!("http://{}/#token=100%€", gateway.address))
        .await;
    browser.await_text("#unlock", "does not accept").await;
    browser
        .open(&format!("http://{}/#token={TOKEN}", gateway.address))
        .await;
    browser.await_text("#pools", "in service").await;
    assert_eq!(browser.evaluate("location.hash").await, "");

    let mut errors = browser.errors().await;
    errors.retain(|error| !error.contains("status of 401") && !error.contains("status of 409"));
    assert_eq!(errors, [""; 0]);
}

// Removes patient data from pages that outlive their session: in the back/forward cache, or in another tab.

const channel = new BroadcastChannel("session");

function clearPage() {
  document.title = "CoTBox Clinic";
  document.body.replaceChildren();
}

if (document.querySelector("[data-signed-out]")) channel.postMessage("signed-out");

if (document.getElementById("sign-out")) {
  // A browser may cache a page in spite of `no-store`. Reloading checks the session and logs the page view.
  addEventListener("pagehide", clearPage);
  addEventListener("pageshow", (event) => event.persisted && location.reload());

  channel.addEventListener("message", () => {
    document.body.hidden = true;
    // The trail page cancels this event to carry its unsaved input to the sign-in page.
    if (!dispatchEvent(new Event("signed-out", { cancelable: true }))) return;
    location.replace(`/sign-in?${new URLSearchParams({ then: location.pathname + location.search })}`);
  });
}

// Retries the requests that the browser drops.
//
// Whenever its machine gains or loses a network interface, Chromium drops the requests that are waiting for a
// connection. That happens often here, since Docker makes an interface for each session that has the network.

const RETRY_DELAYS_MS = [50, 200, 750];

/** Works like `fetch`, but tries again after a failure. Use it only for a request that may safely arrive twice. */
export async function fetchWithRetries(url, options) {
  for (const delay of RETRY_DELAYS_MS) {
    try {
      return await fetch(url, options);
    } catch (error) {
      if (error.name === "AbortError") throw error;
      await new Promise((resolve) => setTimeout(resolve, delay));
    }
  }
  return fetch(url, options);
}
